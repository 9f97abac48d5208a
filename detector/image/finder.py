"""Find where an image has lines of text, with RapidOCR's first model."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...core.errors import GlyphsafeError

# In pixels. A smaller image is enlarged, one up to WHOLE is searched as it is, and a larger one, such as a
# file for print, is reduced. Its views share that many pixels between them. `small_lines` then
# searches it again in small tiles.
SMALLEST, WHOLE, REDUCED = 736**2, 2048**2, 1280**2
MOST_ENLARGED = 3
LONG = 3  # an image with a longer aspect is searched in tiles of this one, each with pixels of its own
STRIP, OVERLAP = 2048, 64  # the least length of those tiles, and what each adds on each side
# In a busy tile much larger than this, the model takes everything for text and finds no line.
SMALL_TILE, SMALL_OVERLAP = 170, 32
ENLARGED, MOST_PIXELS = 1.5, 40e6  # those tiles are enlarged so much, unless that gives more pixels in all
UNREAD = 0.01  # the share of an image that may look like text and not be read, before it gets small tiles
SMALL_LINE = 32  # the height, in the first search, below which a line may be missed or found only in part
MOST_LINES = 1000


class Found(NamedTuple):
    boxes: list[np.ndarray]  # each line's corners [4, 2], in the image's pixels
    searched: Image.Image  # the copy that was searched
    heat: np.ndarray  # [height, width] of that copy: how likely each pixel is to be text


class Finder:
    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, image: Image.Image, views: int = 1, scale: float | None = None) -> Found:
        width, height = (_rounded(side * (scale or _scale(image, views))) for side in image.size)
        gap = 1.0 if image.width * image.height > WHOLE else None  # much faster on a large image
        searched = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=gap)
        heat = self._heat(blue_first(searched), max(LONG * min(searched.size), STRIP), OVERLAP)
        return Found(self._boxes(heat, image), searched, heat)

    def small_lines(self, image: Image.Image, found: Found, read: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Search a large or busy image again, in small tiles. Return the small lines.

        `read` has the corners of the lines in `found` that were read as text.
        """
        import cv2

        reduction, unread = image.width / found.searched.width, (found.heat > 0.3).astype(np.uint8)
        for corners in read:
            cv2.fillConvexPoly(unread, (corners / reduction).round().astype(np.int32), 0)
        if reduction < 1.1 and unread.mean() < UNREAD:
            return []
        scale = min(max(math.sqrt(MOST_PIXELS / (image.width * image.height)), 1), ENLARGED)
        whole = image.resize((_rounded(scale * image.width), _rounded(scale * image.height)))
        boxes = self._boxes(self._heat(blue_first(whole), _rounded(scale * SMALL_TILE), SMALL_OVERLAP), image)
        tallest = max(SMALL_LINE * reduction, SMALL_TILE)
        return [box for box in boxes if min(math.dist(box[0], box[at]) for at in (1, 3)) < tallest]

    def _boxes(self, heat: np.ndarray, image: Image.Image) -> list[np.ndarray]:
        boxes = self._model.postprocess_op(heat[None, None], heat.shape)[0]
        if len(boxes) >= MOST_LINES:
            raise GlyphsafeError(f"The image is over the limit of {MOST_LINES:,} lines of text.")
        back = np.divide(image.size, heat.shape[::-1])
        return [corners * back for corners in self._model.sorted_boxes(boxes)]

    def _heat(self, pixels: np.ndarray, step: int, overlap: int) -> np.ndarray:
        """Return [height, width] for pixels [height, width, 3]. The tiles are joined, so no line is cut."""
        height, width, _ = pixels.shape
        heat = np.zeros((height, width), np.float32)
        for top, left in product(range(0, height, step), range(0, width, step)):
            up, back = min(top, overlap), min(left, overlap)
            tile = pixels[top - up : top + step + overlap, left - back : left + step + overlap]
            if (tile != tile[0, 0]).any():  # much of a file for print is blank
                found = self._model.session(self._model.get_preprocess()(np.ascontiguousarray(tile)))[0, 0]
                heat[top : top + step, left : left + step] = found[up : up + step, back : back + step]
        return heat


def _rounded(side: float) -> int:
    """Return the nearest length that the model takes."""
    return max(32, 32 * round(side / 32))


def _scale(image: Image.Image, views: int) -> float:
    area = min(image.width * image.height, LONG * min(image.size) ** 2)  # of one tile
    if area > WHOLE:
        return math.sqrt(max(REDUCED / views, 1.25 * SMALLEST) / area)
    return min(max(math.sqrt(SMALLEST / (image.width * image.height)), 1), MOST_ENLARGED)


def blue_first(image: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(image)[:, :, ::-1])
