"""Check a text file, a JSON Lines log or a table one line at a time, so that any size fits in memory."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import IO, Any

from ..core.errors import GlyphsafeError
from .detector import MAX_CHARACTERS, Detector
from .prompts.fields import key_words, names_prompt, parse_json
from .verdict import Verdict

TABLES, JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")
DELIMITERS = ",;\t"
HEADER_LINES, MAX_HEADER = 20, 10_000  # lines searched for a table's header, and its length in characters
NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
UTF16_MARKS = "\udcff\udcfe", "\udcfe\udcff"  # UTF-16's byte-order marks, as they look when read as UTF-8
UNREAD = Verdict(error="This is not UTF-8 text: save it as UTF-8.")
Result = tuple[dict[str, Any], Verdict]  # where it came from, and its verdict


def check_lines(detector: Detector, stream: IO[bytes]) -> Iterator[Result]:
    """Yield a verdict for every line, even an empty one. A pipe's lines are answered as they come."""
    lines, copies = tee(_lines(stream))
    verdicts = detector.check_all(copies) if stream.seekable() else map(detector.check, copies)
    for number, (line, verdict) in enumerate(zip(lines, verdicts, strict=True), 1):
        yield {"line": number}, UNREAD if NOT_UTF8.search(line) else verdict


def check_prompts(detector: Detector, stream: IO[bytes], suffix: str = "") -> Iterator[Result]:
    """Yield a verdict for every line as an image prompt or a request, or for every row of a table."""
    if suffix.lower() in TABLES:
        yield from _check_table(detector, map(_table_line, _lines(stream)))
        return
    for number, line in enumerate(_lines(stream), 1):
        if NOT_UTF8.search(line):
            verdict = UNREAD
        # A line over the limit was truncated. It is not parsed, and `check_prompt` gives it an error.
        elif suffix.lower() in JSON_LINES and line.strip() and len(line) <= MAX_CHARACTERS:
            verdict = _check_json(detector, line)
        else:
            verdict = detector.check_prompt(line)
        yield {"line": number}, verdict


def _check_json(detector: Detector, line: str) -> Verdict:
    try:
        request = parse_json(line) or json.loads(line)
    except (ValueError, RecursionError):
        return Verdict(error="This line is not valid JSON: write one whole object or string per line.")
    return detector.check_prompt(request) if isinstance(request, str) else detector.check_request(request)


def _check_table(detector: Detector, lines: Iterator[str]) -> Iterator[Result]:
    """Check each row. A title or the header is checked too, but gets a verdict only if it is not clean."""
    first = list(islice(lines, HEADER_LINES))
    at, delimiter, names = _find_header(first)
    for number, line in enumerate(first[: at + 1], 1):
        if (verdict := detector.check_request({"prompt": line})).verdict != "clean":
            yield {"line": number}, verdict
    rest = (f"{line}\n" for line in chain(first[at + 1 :], lines))
    reader = csv.reader(rest, delimiter=delimiter, strict=True)
    while True:
        source = {"line": at + 2 + reader.line_num}
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield source, Verdict(error=f"This row is not valid CSV ({error}).")
            continue
        if any(cells[len(names) :]):  # a prompt's own commas have shifted the columns
            yield source, detector.check_request({"prompt": delimiter.join(cells)})
        elif any(map(str.strip, cells)):
            yield source, detector.check_request([{k: v} for k, v in zip(names, cells, strict=False)])


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's index in `lines`, the table's delimiter, and the names of its columns."""
    rows = (
        (at, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for at, line in enumerate(lines)
        for delimiter in DELIMITERS
        if len(line) < MAX_HEADER
    )
    if not (headers := [row for row in rows if any(map(_is_prompt_column, row[2]))]):
        raise GlyphsafeError(
            "This table has no column headed 'prompt': add a header, or save one prompt per line as .txt."
        )
    return max(headers, key=lambda header: len(header[2]))  # a title has fewer cells


def _is_prompt_column(name: str) -> bool:
    words = key_words(name)
    return names_prompt(name) and (len(words) == 1 or (len(words) == 2 and "prompt" in name.lower()))


def _table_line(line: str) -> str:
    if NOT_UTF8.search(line):
        raise GlyphsafeError(str(UNREAD.error))
    if len(line) > MAX_CHARACTERS:
        raise GlyphsafeError(f"A line of this table is over the limit of {MAX_CHARACTERS:,} characters.")
    return line


def _lines(stream: IO[bytes]) -> Iterator[str]:
    """Yield the stream's lines. A line over the limit is truncated just past it, to save memory.

    UTF-16 gives only its first line, since every other would get the same error.
    """
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    first = True
    while rest := (line := text.readline(MAX_CHARACTERS + 1)):
        while rest and not rest.endswith("\n"):
            rest = text.readline(MAX_CHARACTERS)
        yield line.removesuffix("\n")
        if first and line.startswith(UTF16_MARKS):
            return
        first = False
