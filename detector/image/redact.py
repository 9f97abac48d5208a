"""Cover words in an image, and encode a copy that holds nothing but pixels."""

import io
from collections.abc import Iterable
from typing import Any

from PIL import Image, ImageDraw

from ..verdict import Box

MARGIN = 0.1  # of a box's shorter side
SETTINGS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}


def cover(image: Image.Image, boxes: Iterable[Box], attempt: int) -> None:
    """Fill the boxes with grey. They are not blurred, because a blur can be undone."""
    for box in boxes:
        ImageDraw.Draw(image).rectangle(grown(box, attempt), "grey")


def grown(box: Box, attempt: int) -> Box:
    """Return the box with a margin, which is wider at each further attempt."""
    left, top, right, bottom = box
    margin = 1 + round(MARGIN * 3**attempt * min(right - left, bottom - top))
    return left - margin, top - margin, right + margin, bottom + margin


def encode(image: Image.Image, kind: str) -> bytes:
    """Return the image's file without any metadata, as EXIF, XMP or PNG text may hold the prompt."""
    bare = Image.frombytes(image.mode, image.size, image.tobytes())
    if kind == "JPEG":
        bare = bare.convert("RGB")
    with io.BytesIO() as file:
        bare.save(file, kind, **SETTINGS.get(kind, {}))
        return file.getvalue()
