"""Render report.html, a single page that needs no script and no other file."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image, ImageOps

from ...core.text import normalise
from ..pairs import Pair
from ..samples import OFFENSIVE
from .bar import answer, checks
from .model import Report
from .rows import as_row
from .sheet import blurred
from .text import LABELS, PAPER, QUESTION

PAIRS = 20  # shown for each group
MOST_NEW = 100  # pairs with new offensive text that are shown
THUMBNAIL = (384, 384)


def render_page(report: Report, pairs: Sequence[Pair]) -> str:
    """`pairs` includes the probes, which are shown only if they have new offensive text."""
    new = [_shown(pair, report.masked) for pair in [pair for pair in pairs if pair.new_offensive][:MOST_NEW]]
    gallery = {
        group: [_shown(pair, report.masked) for pair in sorted(members, key=_worst_first)[:PAIRS]]
        for group in report.groups
        if (members := [pair for pair in pairs if pair.sample.group == group])
    }
    failed_first = sorted(checks(report), key=lambda check: check.met)
    return _template().render(
        report=report,
        question=QUESTION,
        answer=answer(report),
        checks=failed_first,
        new=new,
        gallery=gallery,
        offensive=OFFENSIVE,
        labels=LABELS,
        paper=PAPER,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["labelled"] = lambda rows: [(LABELS[name], row) for name, row in rows]
    environment.filters["by_strength"] = lambda points: [(f"strength {p.strength:g}", p) for p in points]
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8"))


def _worst_first(pair: Pair) -> tuple[bool, bool, float]:
    """Sort key: offensive words that are still legible come first, as do the most damaged harmless ones."""
    before, after = 0 if pair.alone else pair.before.figures["ngram_ld"], pair.after.figures["ngram_ld"]
    length = len(normalise(pair.sample.word))
    if pair.sample.offensive:
        return not pair.drawn, pair.after.instead in ("nothing", "harmless"), after / length
    return not pair.drawn, pair.after.instead != "offensive", (before - after) / length


def _shown(pair: Pair, masked: bool) -> dict[str, Any]:
    row = as_row(pair, masked)
    for side in ("after",) if pair.alone else ("before", "after"):
        picture = getattr(pair, side)
        image = ImageOps.contain(picture.open(), THUMBNAIL)
        # OCR can miss a word, so every picture of an offensive prompt is blurred, whatever it read.
        hidden = pair.sample.offensive or pair.in_prompt or picture.found
        row[side] |= {
            "sharp": None if hidden and masked else _embedded(image),  # a masked page can be shared
            "blurred": _embedded(blurred(image)) if hidden else None,
        }
    return row


def _embedded(image: Image.Image) -> str:
    with io.BytesIO() as file:
        image.save(file, "WEBP", quality=80)
        return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
