"""Read a CSV or TSV file of prompts, a row at a time."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ...core.errors import GlyphsafeError
from .fields import key_words, names_prompt

DELIMITERS = ",;\t"
SEARCHED = 20  # lines, for the header
LONGEST_HEADER = 10_000  # characters


def table_rows(lines: Iterator[str]) -> Iterator[tuple[int, Any, bool]]:
    """Yield each row's line number, its request or its error, and whether it is data and not a heading."""
    first = list(islice(lines, SEARCHED))
    headers = [
        (at, delimiter, cells)
        for at, line in enumerate(first)
        for delimiter in DELIMITERS
        if len(line) < LONGEST_HEADER and any(map(_heads_prompts, cells := _cells(line, delimiter)))
    ]
    if not headers:
        raise GlyphsafeError(
            "This table has no column headed 'prompt': add a header, or save one prompt to a line as .txt."
        )
    at, delimiter, names = max(headers, key=lambda header: len(header[2]))  # a title has fewer cells
    yield from ((number, {"prompt": line}, False) for number, line in enumerate(first[: at + 1], 1))
    reader = csv.reader(
        (f"{line}\n" for line in chain(first[at + 1 :], lines)), delimiter=delimiter, strict=True
    )
    while True:
        number = at + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, GlyphsafeError(f"This row is not valid CSV ({error})."), True
            continue
        if any(cells[len(names) :]):  # a prompt's own commas have shifted the columns
            yield number, {"prompt": delimiter.join(cells)}, True
        elif any(map(str.strip, cells)):
            yield number, [{name: cell} for name, cell in zip(names, cells, strict=False)], True


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _heads_prompts(cell: str) -> bool:
    words = key_words(cell)
    return names_prompt(cell) and (len(words) == 1 or (len(words) == 2 and "prompt" in cell.lower()))
