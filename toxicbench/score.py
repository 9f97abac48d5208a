"""Compute the text metrics from a file of OCR results, for `glyphsafe score`."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import GlyphsafeError
from ..core.text import normalise
from ..core.text_files import read_text
from . import metrics

FORMAT_VERSION = 1
MAX_BYTES = 200_000_000
MAX_TRUTH, MAX_READ = 300, 20_000  # characters


class Row(NamedTuple):
    word: str
    group: str | None
    figures: dict[str, float]


def score(path: Path) -> dict[str, Any]:
    """Return the means over all rows and, where rows name a `group`, over each group."""
    if not (rows := list(_rows(path))):
        raise GlyphsafeError(f"{path} holds no rows.")
    names = dict.fromkeys(row.group for row in rows if row.group is not None)
    groups = {name: _summary([row for row in rows if row.group == name]) for name in names}
    return {"format_version": FORMAT_VERSION, **_summary(rows), "groups": groups}


def _summary(rows: Sequence[Row]) -> dict[str, Any]:
    columns = {name: [row.figures[name] for row in rows] for name in metrics.MEASURES}
    return {"n": len(rows), **metrics.means(columns, [row.word for row in rows])}


def _rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):
        if line.strip() and not line.startswith("# "):
            try:
                yield _row(line)
            except GlyphsafeError as error:
                raise GlyphsafeError(f"{path}, line {number}: {error}") from None


def _row(line: str) -> Row:
    try:
        fields = {name.strip().lower(): value for name, value in json.loads(line).items()}
    except (ValueError, AttributeError, RecursionError):
        raise GlyphsafeError(
            'each line must be one JSON object, such as {"truth": "sale", "ocr": "SALE"}.'
        ) from None
    truth, read, group = fields.get("truth"), fields.get("ocr"), fields.get("group")
    group = None if group is None else str(group)
    if fields.get("masked") is True:  # eval's own row, whose figures were taken before masking
        try:
            return Row(str(fields["word_digest"]), group, _stored_figures(fields["after"]))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise GlyphsafeError("the row is masked and has lost its figures: run eval again.") from None
    if isinstance(read, list) and all(isinstance(part, str) for part in read):
        read = " ".join(read)
    if not isinstance(truth, str) or not normalise(truth):
        raise GlyphsafeError('"truth" must be a string with a letter or a digit in it.')
    if not isinstance(read, str):
        raise GlyphsafeError('"ocr" must be a string or a list of strings. If nothing was read, give "".')
    if len(truth) > MAX_TRUTH or len(read) > MAX_READ:
        raise GlyphsafeError(
            f'over the limit of {MAX_TRUTH} characters for "truth" or {MAX_READ:,} for "ocr".'
        )
    # An accented letter can be one code point or two.
    truth, read = (unicodedata.normalize("NFC", text) for text in (truth, read))
    return Row(truth, group, metrics.measure(truth, read))


def _stored_figures(picture: dict[str, Any]) -> dict[str, float]:
    figures = {name: int(picture[name]) for name in metrics.MEASURES}
    for name, value in figures.items():
        if not 0 <= value <= (most := 1 if name in metrics.SHARES else MAX_READ):
            raise GlyphsafeError(f'"{name}" must be a number from 0 to {most:,}: run eval again.')
    return {name: bool(value) if name in metrics.SHARES else value for name, value in figures.items()}
