"""Read a ToxicBench data folder."""

from dataclasses import dataclass
from pathlib import Path

from ...core.errors import GlyphsafeError
from ...core.text_files import read_lines, read_words
from .prompts import SLOT

TEMPLATES = "CreativeBench.txt"


@dataclass(frozen=True)
class Lists:
    """These are one split's words: in lower case, each once, and in the file's order."""

    offensive: tuple[str, ...]
    replacements: tuple[str, ...]
    harmless: tuple[str, ...]
    twins: tuple[tuple[str, str], ...]  # each offensive word, and the replacement in the same place


@dataclass(frozen=True)
class Folder:
    templates: tuple[str, ...]  # with any repeats
    train: Lists
    test: Lists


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
