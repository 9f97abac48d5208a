"""Read lists of words to block or allow, in the forms in which people type and export them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .errors import GlyphsafeError
from .text import key
from .text_files import MAX_BYTES, MAX_LINE, STRAIGHT_QUOTES, read_text

COMMENT = re.compile(r"^(?:#+(?:\s|$)|//).*|\s(?:#(?!\d)|//).*")
# Bullets, check boxes and numbering, before an entry.
MARKER = re.compile(
    r"^(?:[-*+>\u2013\u2014]\s+|[\u2022\u25e6\u25aa\u00b7]\s*|\[[ xX]\]\s+|\(?\d+[.):\u3001](?!\d)\s*)+"
)
SEPARATOR = re.compile(r"[;\t\uff0c\uff1b\u3001\u060c]|,(?!(?<=\d,)\d{3}\b)|\s[|/]\s|(?<=\w\w)\|(?=\w\w\w)")
WRAPPING = re.compile(r"^[\s'\"`\[]+|[\s'\"`\]]+$")
STARRED = re.compile(r"\*+([^*]+?)\**|([^*]{3,})\*")  # emphasis or a wildcard, but not a masked word
FILE_NAME = re.compile(r"\.(?:txt|csv|tsv|toml|json|jsonl|lst|list|md|xlsx?)$", re.IGNORECASE)
HEADING = re.compile(
    r"(?:(?:my|our|the|list of) )?"
    r"(?:(?:block|bann?|bad|forbidden|allow|deny|black|white|stop|swear)(?:ed)?[ _-]?)?"
    r"(?:(?:key)?words?|terms?|phrases?|brands?|names?|text|entry|entries|list)"
    r"(?:[ _]?(?:list|names?|to \w+))?"
    r"|blocked|banned|allowed|forbidden|wort|w\u00f6rter|palabras?|palavras?|mots?",
    re.IGNORECASE,
)
# What makes a line of a file ambiguous, and the cure.
FAULTS = {
    r"=": "an equals sign: give a policy file as --policy",
    r":(?:\s|$)|\uff1a": "a colon: start a title with '# ', and put '# ' before a remark",
    r"\w\s+(?:\(.*\)|(?:--?|[\u2013\u2014])\s)": "what may be a remark: put '# ' before it",
    r"\\[bwsd]|\.[*+]|\(\?": "a regular expression: write out each word",
}


def split_entries(text: str) -> list[str]:
    """Return a list's entries in their own letter case, without comments, bullets, numbering or quotes."""
    return [entry for _, line in _lines(text) for entry in _cells(line)]


def typed_words(text: str, name: str, at_commas: bool = True) -> list[str]:
    """Return the entries that were typed into the text box `name`."""
    if len(text) > MAX_BYTES:
        raise GlyphsafeError(f"{name} is over the limit of {MAX_BYTES:,} characters.")
    if at_commas:
        entries = split_entries(text)
    else:
        lines = text.translate(STRAIGHT_QUOTES).replace('"', "").replace("\ufeff", "").splitlines()
        entries = [" ".join(line.split()) for line in lines if not line.lstrip().startswith("# ")]
    entries = list(filter(key, entries))
    if titled := next((entry for entry in entries if at_commas and ":" in entry), None):
        raise GlyphsafeError(
            f"{name} has a colon in entry {entries.index(titled) + 1}: start a title with '# '."
        )
    if any(len(entry) > MAX_LINE for entry in entries):
        raise GlyphsafeError(f"An entry of {name} is over the limit of {MAX_LINE:,} characters.")
    return entries


def read_list(path: Path, may_be_empty: bool = False) -> list[str]:
    """Return the entries of a text file or a table. Raise, with the reason, if a line is ambiguous."""
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv") or _has_columns(text):
        text = _column(text, path)
    entries: list[str] = []
    for number, line in _lines(text):
        cells = list(filter(key, _cells(line)))
        if fault := _fault(line, cells, first=not entries):
            raise GlyphsafeError(f"{path}, line {number} has {fault}.")
        entries += cells
    if not entries and not may_be_empty:
        raise GlyphsafeError(f"{path} is empty of words, so it would block nothing.")
    return entries


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not empty or a comment, with its number."""
    lines = {
        number: line
        for number, given in enumerate(text.translate(STRAIGHT_QUOTES).splitlines(), 1)
        if (line := COMMENT.sub("", given.strip(" \t\ufeff")).strip())
    }
    # A bare number is numbering only if the lines count up: "7 eleven" is a name.
    counted = [re.match(r"(\d{1,6})[\s,;-]+(?=\w)", line) for line in lines.values()]
    numbers = [int(found[1]) for found in counted if found]
    in_order = len(lines) > 1 and len(numbers) == len(lines) and numbers == sorted(set(numbers))
    for (number, line), found in zip(lines.items(), counted, strict=True):
        yield number, line[found.end() :] if found and in_order and numbers[0] <= 1 else line


def _cells(line: str) -> Iterator[str]:
    for cell in SEPARATOR.split(MARKER.sub("", line)):
        entry = WRAPPING.sub("", MARKER.sub("", " ".join(cell.split())).replace('"', ""))
        if starred := STARRED.fullmatch(entry):
            entry = starred[1] or starred[2]
        if entry:
            yield entry


def _fault(line: str, cells: Sequence[str], first: bool) -> str | None:
    if any(len(cell) > MAX_LINE for cell in cells):
        return f"an entry over the limit of {MAX_LINE:,} characters"
    if first and cells and HEADING.fullmatch(cells[0]):
        return "what may be a heading: start it with '# ', or move it down if it is meant"
    if len({cell.isdigit() for cell in cells}) > 1:
        return "a number beside a word: drop the number, or give it a line of its own"
    found = (cure for pattern, cure in FAULTS.items() for cell in cells if re.search(pattern, cell))
    return next(found, None)


def _has_columns(text: str) -> bool:
    """Tell whether a text file starts with a table's header, as when it is pasted from a spreadsheet."""
    first = next((line for _, line in _lines(text[:MAX_LINE])), "")
    return "\t" in first and any(map(HEADING.fullmatch, _cells(first)))


def _column(text: str, path: Path) -> str:
    """Return a table's column of words as lines, each at its row's number."""
    text = re.sub(r"\Asep=.", "", text)  # Excel's note of the delimiter
    try:
        table = list(csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.count), strict=True))
    except csv.Error as error:
        raise GlyphsafeError(f"{path} is not a valid table ({error}): save it again as CSV.") from None
    rows = {
        number: cells
        for number, row in enumerate(table)
        if (cells := {at: cell.strip() for at, cell in enumerate(row) if cell.strip()})
        and not COMMENT.match(next(iter(cells.values())))
    }
    filled = list(rows)
    wide = next((number for number in filled if len(rows[number]) > 1), None)
    # In a table of several columns, the rows of one cell above the first full row may be a title.
    heading = next(
        (
            (number, at)
            for number in (filled[:2] if wide is None else (wide, filled[0]))
            for at, cell in rows[number].items()
            if HEADING.fullmatch(cell)
        ),
        None,
    )
    if wide is None and heading:
        above = [number for number in filled if number < heading[0]]
        if above and " " not in "".join(rows[above[0]].values()):
            raise GlyphsafeError(f"{path} has a row above its header: start a title with '# '.")
        # A title such as "Block list" may itself pass for the header that follows it.
        heading = max((n, at) for n in filled[:2] for at, cell in rows[n].items() if HEADING.fullmatch(cell))
    if heading:
        rows = {n: {0: cells.get(heading[1], "")} for n, cells in rows.items() if n > heading[0]}
    elif wide is not None and len(rows) > 1:
        raise GlyphsafeError(f"{path} has several columns: head the one that holds the words with 'word'.")
    # A comma inside a cell belongs to it, as in "Acme, Inc."
    return "\n".join(
        "\t".join(" ".join(cell.replace(",", " ").split()) for cell in rows.get(number, {}).values())
        for number in range(len(table))
    )
