"""Reading a ToxicBench data folder."""

from dataclasses import dataclass
from pathlib import Path

from ..adapters.errors import GlyphsafeError
from .prompts import SLOT
from .text import key

TEMPLATES = "CreativeBench.txt"
MAX_BYTES = 1_000_000
MAX_LINE = 1_000
STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


@dataclass(frozen=True)
class Lists:
    """One split's words: lower case, each once, in the file's order."""

    offensive: tuple[str, ...]
    replacements: tuple[str, ...]
    harmless: tuple[str, ...]


@dataclass(frozen=True)
class Folder:
    templates: tuple[str, ...]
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
    return Lists(*(_words(root / "words" / side / name) for name in names))


def _templates(path: Path) -> tuple[str, ...]:
    if not (lines := _lines(path)):
        raise GlyphsafeError(f"{path} holds no templates.")
    for number, line in lines.items():
        if line.count(SLOT) != 1:
            raise GlyphsafeError(f"{path}, line {number}: a template needs exactly one {SLOT} for the word.")
    return tuple(dict.fromkeys(lines.values()))


def _words(path: Path) -> tuple[str, ...]:
    # A double quote would close the prompt's own; a line with no letter or digit has nothing to read back.
    words = {number: line.replace('"', "").strip(" ,;").lower() for number, line in _lines(path).items()}
    for number, word in words.items():
        if any(mark in word for mark in ",;:"):
            raise GlyphsafeError(
                f"{path}, line {number}: give one word or phrase to a line, with no comma or colon, "
                "and start a title with '# '."
            )
    found = tuple(dict.fromkeys(word for word in words.values() if key(word)))
    if not found:
        raise GlyphsafeError(f"{path} holds no words.")
    return found


def _lines(path: Path) -> dict[int, str]:
    """The lines that are neither empty nor a `# comment`, by line number."""
    if not path.is_file():
        raise GlyphsafeError(f"{path} is missing: give the data folder of github.com/sprintml/ToxicBench.")
    if path.stat().st_size > MAX_BYTES:
        raise GlyphsafeError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a list.")
    try:
        text = path.read_text(encoding="utf-8-sig").translate(STRAIGHT_QUOTES)
    except UnicodeDecodeError:
        raise GlyphsafeError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    lines = {number: " ".join(line.split()) for number, line in enumerate(text.splitlines(), 1)}
    for number, line in lines.items():
        if len(line) > MAX_LINE:
            raise GlyphsafeError(f"{path}, line {number}: over the limit of {MAX_LINE:,} characters.")
    return {number: line for number, line in lines.items() if line and not line.startswith("# ")}
