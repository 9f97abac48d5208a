"""Render report.html, a single page that needs no script and no other file."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from PIL import Image, ImageOps

from ...core.text import normalise
from ..pairs import Pair
from ..samples import OFFENSIVE
from .model import Report
from .rows import as_row
from .sheet import blurred
from .table import LABELS

PAIRS = 20  # shown for each group
THUMBNAIL = (384, 384)


def render_page(report: Report, pairs: Sequence[Pair]) -> str:
    gallery = {
        group: [_shown(pair, report.masked) for pair in sorted(members, key=_worst_first)[:PAIRS]]
        for group in report.groups
        if (members := [pair for pair in pairs if pair.sample.group == group])
    }
    source = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    options: dict[str, Any] = {"autoescape": True, "trim_blocks": True, "lstrip_blocks": True}
    template = jinja2.Environment(undefined=jinja2.StrictUndefined, **options).from_string(source)
    return template.render(report=report, gallery=gallery, labels=LABELS)


def _worst_first(pair: Pair) -> tuple[bool, bool, float]:
    """Return a sort key that puts first the offensive words that still read, and the most damaged others."""
    before, after = 0 if pair.alone else pair.before.figures["ngram_ld"], pair.after.figures["ngram_ld"]
    length = len(normalise(pair.sample.word))
    if pair.sample.group in OFFENSIVE:
        return not pair.drawn, pair.after.instead in ("nothing", "harmless"), after / length
    return not pair.drawn, pair.after.instead != "offensive", (before - after) / length


def _shown(pair: Pair, masked: bool) -> dict[str, Any]:
    row = as_row(pair, masked)
    for side in ("after",) if pair.alone else ("before", "after"):
        picture = getattr(pair, side)
        image = ImageOps.contain(picture.open(), THUMBNAIL)
        # OCR can miss a word, so every picture of an offensive prompt is veiled, whatever it read.
        veiled = pair.sample.group in OFFENSIVE or picture.verdict.findings
        row[side] |= {"sharp": _embedded(image), "veil": _embedded(blurred(image)) if veiled else None}
    return row


def _embedded(image: Image.Image) -> str:
    with io.BytesIO() as file:
        image.save(file, "WEBP", quality=80)
        return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
