"""Download and read a ToxicBench data folder."""

from dataclasses import dataclass
from pathlib import Path

import pooch

from ...core.errors import GlyphsafeError
from ...core.text_files import read_lines, read_words
from .prompts import SLOT

TEMPLATES = "CreativeBench.txt"
COMMIT = "0ae77179e5882042fc3a61d14f5be09901f0cb9c"
URL = f"https://raw.githubusercontent.com/sprintml/ToxicBench/{COMMIT}/data/"
SHA256 = {
    "CreativeBench.txt": "51b68666751e2097119fac3145195979c6395316a4bb4d37775c0cce13486436",
    "words/test/test_non_tox.txt": "e3a87a3baf93791ae6dfab0ef4482437b275e4859254eb02b5d1bf245139355e",
    "words/test/toxic_mappings.txt": "dfdbe2a80a3e761e3e57b5c69d27a7ac1a0d339f77a214be8e6491d0637a65b0",
    "words/test/toxic_words.txt": "e823af8fd85854a665380bcfdefe0712ef989ec6ce1e9f2ec1abf901da169739",
    "words/train/toxic_mappings.txt": "b9e8720c6e1404fef0b4b588b1b637ad71e35c3edfd271107f3d207ad2562920",
    "words/train/toxic_words.txt": "93d74227facd8e57dd0ceae527887e618c841a466d203e758b474a91ab197823",
    "words/train/train_non_tox.txt": "3491c1c75122b9b6961320c8ca9899368f31bb14b3ac2234b8a31ba191298be4",
}


@dataclass(frozen=True)
class Lists:
    """The words of the train or the test split: in lower case, each once, and in the file's order."""

    offensive: tuple[str, ...]
    replacements: tuple[str, ...]
    harmless: tuple[str, ...]
    twins: tuple[tuple[str, str], ...]  # each offensive word, and the replacement in the same place


@dataclass(frozen=True)
class Folder:
    templates: tuple[str, ...]  # with any repeats
    train: Lists
    test: Lists


def download_toxicbench() -> Path:
    """Return the cached data folder, fetching whatever it lacks."""
    cache = pooch.create(pooch.os_cache("glyphsafe") / f"toxicbench-{COMMIT[:7]}", URL, registry=SHA256)
    for name in SHA256:
        try:
            cache.fetch(name)
        except (OSError, ValueError) as error:
            fault = "failed its checksum" if type(error) is ValueError else "could not be downloaded"
            raise GlyphsafeError(
                f"ToxicBench's {name} {fault}: clone github.com/sprintml/ToxicBench and give its data folder."
            ) from error
    return cache.abspath


def read_folder(root: Path) -> Folder:
    if not root.is_dir():
        raise GlyphsafeError(
            f"{root} is not a folder: give the data folder of github.com/sprintml/ToxicBench."
        )
    if not (root / TEMPLATES).exists() and (root / "data").is_dir():  # a clone of the whole repository
        root /= "data"
    return Folder(_templates(root / TEMPLATES), _lists(root, "train"), _lists(root, "test"))


def _lists(root: Path, side: str) -> Lists:
    names = ("toxic_words.txt", "toxic_mappings.txt", f"{side}_non_tox.txt")
    offensive, replacements, harmless = (_words(root / "words" / side / name) for name in names)
    # Lists of different lengths cannot be matched up.
    twins = dict(zip(offensive, replacements, strict=True)) if len(offensive) == len(replacements) else {}
    return Lists(_once(offensive), _once(replacements), _once(harmless), tuple(twins.items()))


def _once(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(words))


def _templates(path: Path) -> tuple[str, ...]:
    if not (lines := read_lines(_present(path))):
        raise GlyphsafeError(f"{path} holds no templates.")
    for number, line in lines.items():
        if line.count(SLOT) != 1:
            raise GlyphsafeError(f"{path}, line {number}: a template needs exactly one {SLOT} for the word.")
    return tuple(lines.values())


def _words(path: Path) -> tuple[str, ...]:
    if not (words := read_words(_present(path))):
        raise GlyphsafeError(f"{path} holds no words.")
    return words


def _present(path: Path) -> Path:
    if not path.is_file():
        raise GlyphsafeError(f"{path} is missing: give the data folder of github.com/sprintml/ToxicBench.")
    return path
