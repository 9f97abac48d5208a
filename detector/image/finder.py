"""Locate the lines of text in an image, with RapidOCR's text detection model."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...core.errors import GlyphsafeError
from ..verdict import Box
from .lines import box_around, crop

# Areas in pixels. An image under SMALLEST is enlarged, and one up to WHOLE is searched as it is. A larger one
# is reduced to REDUCED, divided among its views, and `small_lines` then searches it again in small tiles.
SMALLEST, WHOLE, REDUCED = 736**2, 2048**2, 1280**2
MAX_ENLARGEMENT = 3
LONG = 3  # an image with a longer aspect ratio is searched in tiles of this ratio
STRIP, OVERLAP = 2048, 64  # the least length of those tiles, and their overlap on each side
# In a busy tile much larger than this, the model takes everything for text and finds no line.
SMALL_TILE, SMALL_OVERLAP = 170, 32
ENLARGED, MAX_TILED = 1.5, 40e6  # small tiles are enlarged by this factor, up to this many pixels in all
UNREAD = 0.01  # small tiles are used if this fraction of the image looks like text but was not read
SMALL_LINE = 32  # the first search may miss all or part of a line that is lower than this
MAX_LINES = 1000
TEXT, LETTERING = (
    0.3,
    0.75,
)  # the heat of a pixel that may be text, and the mean heat of a line that surely is
STROKES = 0.2  # the least share of the columns of a line's middle that have an edge

# A speck is a small mark that the model overlooks in the whole image, but may read close up.
SPECK_EDGE = 10  # the least step in brightness, of 255
SPECK_CONTRAST = 4  # the least step, as a multiple of the image's 90th percentile
SPECK_HEIGHT, SPECK_LENGTH = 28, 10  # its shorter side at most and longer side at least, in searched pixels
SPECK_MARGIN = np.array([-4, -4, 4, 4])
MAX_SPECKS = 16


class Search(NamedTuple):
    boxes: list[np.ndarray]  # each line's corners [4, 2], in the image's pixels
    searched: Image.Image  # the copy that was searched
    heat: np.ndarray  # [height, width] of that copy: how likely each pixel is to be text


class LineFinder:
    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, image: Image.Image, views: int = 1, scale: float | None = None) -> Search:
        width, height = (_rounded(side * (scale or _scale(image, views))) for side in image.size)
        gap = 1.0 if image.width * image.height > WHOLE else None  # much faster on a large image
        searched = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=gap)
        heat = self._heat(as_bgr(searched), max(LONG * min(searched.size), STRIP), OVERLAP)
        return Search(self._boxes(heat, image), searched, heat)

    def small_lines(self, image: Image.Image, found: Search, read: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Search a large or busy image again, in small tiles. Return the small lines.

        `read` has the corners of the lines in `found` that were read as text.
        """
        import cv2

        reduction, unread = image.width / found.searched.width, (found.heat > TEXT).astype(np.uint8)
        for corners in read:
            cv2.fillConvexPoly(unread, (corners / reduction).round().astype(np.int32), 0)
        if reduction < 1.1 and unread.mean() < UNREAD:
            return []
        scale = min(max(math.sqrt(MAX_TILED / (image.width * image.height)), 1), ENLARGED)
        whole = image.resize((_rounded(scale * image.width), _rounded(scale * image.height)))
        boxes = self._boxes(self._heat(as_bgr(whole), _rounded(scale * SMALL_TILE), SMALL_OVERLAP), image)
        tallest = max(SMALL_LINE * reduction, SMALL_TILE)
        return [box for box in boxes if min(math.dist(box[0], box[at]) for at in (1, 3)) < tallest]

    def _boxes(self, heat: np.ndarray, image: Image.Image) -> list[np.ndarray]:
        boxes = self._model.postprocess_op(heat[None, None], heat.shape)[0]
        if len(boxes) >= MAX_LINES:
            raise GlyphsafeError(f"The image is over the limit of {MAX_LINES:,} lines of text.")
        back = np.divide(image.size, heat.shape[::-1])
        return [corners * back for corners in self._model.sorted_boxes(boxes)]

    def _heat(self, pixels: np.ndarray, step: int, overlap: int) -> np.ndarray:
        """Map pixels [height, width, 3] to a heat map [height, width]. Tiles overlap, so no line is cut."""
        height, width, _ = pixels.shape
        heat = np.zeros((height, width), np.float32)
        for top, left in product(range(0, height, step), range(0, width, step)):
            up, back = min(top, overlap), min(left, overlap)
            tile = pixels[top - up : top + step + overlap, left - back : left + step + overlap]
            if (tile != tile[0, 0]).any():  # much of a print file is blank
                found = self._model.session(self._model.get_preprocess()(np.ascontiguousarray(tile)))[0, 0]
                heat[top : top + step, left : left + step] = found[up : up + step, back : back + step]
        return heat


def is_lettering(image: Image.Image, found: Search, corners: np.ndarray) -> bool:
    """Tell whether the model is sure of a line that it found. It is less so of emblems and patterns."""
    import cv2

    points = corners * np.divide(found.searched.size, image.size)
    left, top, right, bottom = box_around(points, found.searched.size)
    heat = found.heat[top:bottom, left:right]
    inside = cv2.fillConvexPoly(np.zeros(heat.shape, np.uint8), (points - (left, top)).astype(np.int32), 1)
    heat = heat[(inside > 0) & (heat > TEXT)]
    return bool(heat.size and heat.mean() >= LETTERING) and _has_strokes(crop(image, corners))


def _has_strokes(strip: Image.Image) -> bool:
    """The model also takes a plain bar for a line, such as the one that covers a redacted word."""
    strip = strip if strip.width >= strip.height else strip.transpose(Image.Transpose.ROTATE_90)
    grey = np.asarray(strip.convert("L").resize((round(24 * strip.width / strip.height), 24)), int)
    steps = np.abs(np.diff(grey[8:16, 7:-7])).max(0)
    return bool((steps > max(SPECK_EDGE, np.ptp(grey) / 8)).mean() >= STROKES)


def specks(image: Image.Image, found: Search) -> list[Box]:
    """Return the boxes of the longest specks, in the image's pixels, except those already found as lines."""
    import cv2

    steps = cv2.morphologyEx(np.asarray(found.searched.convert("L")), cv2.MORPH_GRADIENT, np.ones((3, 3)))
    # On a plain canvas any edge may be text. On a busy one, only a strong edge is worth a closer look.
    edges = steps > max(SPECK_EDGE, SPECK_CONTRAST * float(np.percentile(steps[::4, ::4], 90)))
    marks = cv2.dilate(edges.astype(np.uint8), np.ones((5, 5)))
    back, boxes = np.tile(np.divide(image.size, found.searched.size), 2), list[Box]()
    sizes = cv2.connectedComponentsWithStats(marks)[2][1:, :4]
    for left, top, width, height in sorted(sizes.tolist(), key=lambda box: -max(box[2:])):
        # In a reduced copy a small line is found only in part, so there every speck gets a closer look.
        seen = back[0] <= 1.05 and found.heat[top : top + height, left : left + width].mean() > 0.25
        if (
            min(width, height) <= SPECK_HEIGHT
            and max(width, height) >= max(SPECK_LENGTH, 1.2 * min(width, height))
            and not seen
        ):
            box = (np.array([left, top, left + width, top + height]) + SPECK_MARGIN) * back
            boxes.append(tuple(box.clip(0, image.size * 2).round().astype(int).tolist()))
    return boxes[:MAX_SPECKS]


def _rounded(side: float) -> int:
    """Return the nearest length that the model takes."""
    return max(32, 32 * round(side / 32))


def _scale(image: Image.Image, views: int) -> float:
    area = min(image.width * image.height, LONG * min(image.size) ** 2)  # of one tile
    if area > WHOLE:
        return math.sqrt(max(REDUCED / views, 1.25 * SMALLEST) / area)
    return min(max(math.sqrt(SMALLEST / (image.width * image.height)), 1), MAX_ENLARGEMENT)


def as_bgr(image: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(image)[:, :, ::-1])
