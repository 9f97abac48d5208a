"""Give verdicts for the lines of a text one at a time, so that memory does not grow with their number."""

import io
import json
import re
from collections.abc import Iterator
from itertools import tee
from typing import IO, Any

from ..core.errors import GlyphsafeError
from .detector import MAX_CHARACTERS, Detector
from .prompts.fields import parse_json
from .prompts.tables import table_rows
from .verdict import Verdict

TABLES, JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")
NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
UTF16_MARKS = "\udcff\udcfe", "\udcfe\udcff"  # its byte-order marks, as UTF-8 fails to read them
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
        yield from _check_table(detector, _lines(stream))
        return
    for number, line in enumerate(_lines(stream), 1):
        if NOT_UTF8.search(line):
            verdict = UNREAD
        # A line over the limit was cut short, so it goes on as it is, to be refused.
        elif suffix.lower() in JSON_LINES and line.strip() and len(line) <= MAX_CHARACTERS:
            verdict = _check_json(detector, line)
        else:
            verdict = detector.check_prompt(line)
        yield {"line": number}, verdict


def _check_json(detector: Detector, line: str) -> Verdict:
    try:
        request = parse_json(line) or json.loads(line)
    except (ValueError, RecursionError):
        return Verdict(error="This line is not valid JSON: give one whole object or string to a line.")
    return detector.check_prompt(request) if isinstance(request, str) else detector.check_request(request)


def _check_table(detector: Detector, lines: Iterator[str]) -> Iterator[Result]:
    """A title or a header is checked too, but gets a verdict only if it is not clean."""

    def readable(line: str) -> str:
        if NOT_UTF8.search(line):
            raise GlyphsafeError(str(UNREAD.error))
        if len(line) > MAX_CHARACTERS:
            raise GlyphsafeError(f"A line of this table is over the limit of {MAX_CHARACTERS:,} characters.")
        return line

    for number, row, is_data in table_rows(map(readable, lines)):
        verdict = Verdict(error=str(row)) if isinstance(row, GlyphsafeError) else detector.check_request(row)
        if is_data or verdict.verdict != "clean":
            yield {"line": number}, verdict


def _lines(stream: IO[bytes]) -> Iterator[str]:
    """Yield the stream's lines. One that is over the limit is cut just past it, to save memory.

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
