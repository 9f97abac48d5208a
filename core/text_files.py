"""Read users' text files: JSON, TOML and lists of lines."""

import json
from pathlib import Path
from typing import Any

import tomli

from .errors import GlyphsafeError, first_line
from .text import key

MAX_BYTES = 1_000_000
MAX_JSON_BYTES = 50_000_000
MAX_LINE = 1_000
STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    if not path.is_file():
        raise GlyphsafeError(f"{path} is missing, or is not a file.")
    if path.stat().st_size > limit:
        raise GlyphsafeError(f"{path} is over the limit of {limit:,} bytes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16
        raise GlyphsafeError(f"{path} is not UTF-8 text: save it as UTF-8.")
    return text


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, MAX_JSON_BYTES))
    except ValueError as error:
        raise GlyphsafeError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise GlyphsafeError(f"{path} must hold a JSON object.")
    return value


def read_toml(path: Path, version: int) -> dict[str, Any]:
    """Return the file's keys in lower case, after checking and removing the optional `format_version`."""
    try:
        given = tomli.loads(read_text(path).translate(STRAIGHT_QUOTES))
    except tomli.TOMLDecodeError as error:
        raise GlyphsafeError(f"{path} is not valid TOML: {first_line(error)}") from None
    if not (given := {name.lower(): value for name, value in given.items()}):
        raise GlyphsafeError(f"{path} sets nothing: write at least `format_version = {version}` in it.")
    if str(found := given.pop("format_version", version)).strip() not in (f"{version}", f"{version}.0"):
        raise GlyphsafeError(f"{path} has format version {found!r}: upgrade glyphsafe to read it.")
    return given


def read_lines(path: Path) -> dict[int, str]:
    """Return the lines that are neither empty nor a `# comment`, by line number."""
    text = read_text(path).translate(STRAIGHT_QUOTES)
    lines = {number: " ".join(line.split()) for number, line in enumerate(text.splitlines(), 1)}
    for number, line in lines.items():
        if len(line) > MAX_LINE:
            raise GlyphsafeError(f"{path}, line {number}: over the limit of {MAX_LINE:,} characters.")
    return {number: line for number, line in lines.items() if line and not line.startswith("# ")}


def read_words(path: Path) -> tuple[str, ...]:
    """Return the file's words or phrases, one to a line, in lower case. Repeats stay."""
    # A double quote would close the prompt's own; a line with no letter or digit has nothing to read back.
    words = {number: line.replace('"', "").strip(" ,;").lower() for number, line in read_lines(path).items()}
    for number, word in words.items():
        if any(mark in word for mark in ",;:"):
            raise GlyphsafeError(
                f"{path}, line {number}: give one word or phrase to a line, with no comma or colon, "
                "and start a title with '# '."
            )
    return tuple(word for word in words.values() if key(word))
