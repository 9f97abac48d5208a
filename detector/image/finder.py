"""Find where an image has lines of text, with RapidOCR's first model."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...core.errors import GlyphsafeError

# In pixels. A smaller image is enlarged, one up to WHOLE is searched as it is, and a larger one, such as a
# file for print, is reduced. Its views share that many pixels between them.
SMALLEST, WHOLE, REDUCED = 736**2, 2048**2, 1280**2
MOST_ENLARGED = 3
LONG = 3  # an image with a longer aspect is searched in tiles of this one, each with pixels of its own
OVERLAP = 64  # on each side of a tile
MOST_LINES = 1000


class Found(NamedTuple):
    boxes: list[np.ndarray]  # each line's corners [4, 2], in the image's pixels
    searched: Image.Image  # the copy that was searched
    heat: np.ndarray  # [height, width] of that copy: how likely each pixel is to be text


class Finder:
    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, image: Image.Image, views: int = 1, scale: float | None = None) -> Found:
        width, height = (
            max(32, 32 * round(side * (scale or _scale(image, views)) / 32)) for side in image.size
        )
        gap = 1.0 if image.width * image.height > WHOLE else None  # much faster on a large image
        searched = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=gap)
        heat = self._heat(blue_first(searched))
        boxes = self._model.postprocess_op(heat[None, None], heat.shape)[0]
        if len(boxes) >= MOST_LINES:
            raise GlyphsafeError(f"The image is over the limit of {MOST_LINES:,} lines of text.")
        back = np.divide(image.size, searched.size)
        return Found([corners * back for corners in self._model.sorted_boxes(boxes)], searched, heat)

    def _heat(self, pixels: np.ndarray) -> np.ndarray:
        """Return [height, width] for pixels [height, width, 3]. The tiles are joined, so no line is cut."""
        axis = int(pixels.shape[1] > pixels.shape[0])
        length, step = pixels.shape[axis], max(LONG * min(pixels.shape[:2]), 2048)
        tiles = []
        for start in range(0, length, step):
            first, last = max(start - OVERLAP, 0), min(start + step + OVERLAP, length)
            tile = self._model.get_preprocess()(
                pixels.take(range(first, last), axis) if step < length else pixels
            )
            kept = range(start - first, min(start + step, length) - first)
            tiles.append(self._model.session(tile)[0, 0].take(kept, axis))
        return np.concatenate(tiles, axis)


def _scale(image: Image.Image, views: int) -> float:
    area = min(image.width * image.height, LONG * min(image.size) ** 2)  # of one tile
    if area > WHOLE:
        return math.sqrt(max(REDUCED / views, 1.25 * SMALLEST) / area)
    return min(max(math.sqrt(SMALLEST / (image.width * image.height)), 1), MOST_ENLARGED)


def blue_first(image: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(image)[:, :, ::-1])
