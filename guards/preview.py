"""Draw where a guard found offensive text, without showing the words."""

from PIL import Image, ImageDraw, ImageFont

from ..core.text import mask
from ..detector.image.redact import grown
from ..detector.verdict import BRIEF_WORD
from .pixels import as_picture
from .text_guard import Guarded

SIDE = 512
COLOURS = {"block": "#e5484d", "review": "#f5a524"}
COVER = "#202020"


def preview(guarded: Guarded) -> Image.Image:
    """Return a small copy in which each finding is covered, outlined and labelled with its masked word.

    Where a finding has no place, or the image could not be read, all of it is covered.
    """
    (height, width), verdict = guarded.mask.shape, guarded.verdict
    scale = SIDE / max(height, width)
    size = max(round(scale * width), 1), max(round(scale * height), 1)
    boxes = [(grown(found.box, 0), found) for found in verdict.findings if found.box]
    if verdict.error or len(boxes) < len(verdict.findings):
        picture = Image.new("RGB", size, COVER)
    else:
        picture = as_picture(guarded.image).convert("RGB").resize(size)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(18)
    for box, _ in boxes:
        pen.rectangle([scale * edge for edge in box], COVER)
    for box, found in boxes:
        left, top, right, bottom = (
            min(max(scale * edge, 0), side - 1) for edge, side in zip(box, 2 * size, strict=True)
        )
        pen.rectangle((left, top, right, bottom), None, COLOURS[found.action], 3)
        middle = (left + right) / 2, (top + bottom) / 2
        pen.text(middle, mask(found.word[:BRIEF_WORD]), "white", font, "mm")
    return picture
