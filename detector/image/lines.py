"""The lines of text that OCR has read: where each character lies, and the order to read the lines in."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from PIL import Image

from ..verdict import Box

# In heights of the smaller line: the widest gap inside a block of text, and the largest offset within a row.
NEAR, LEVEL = 1.2, 0.4
HEIGHT = 48  # of a line, in the pixels that OCR reads
PARALLEL = 0.85  # the least cosine of the angle between two lines of one block


@dataclass(frozen=True)
class Line:
    text: str
    corners: np.ndarray  # [4, 2]: clockwise from the top left of the text, whichever way up it is
    # Where each character starts, and the last one ends, as fractions of the line.  Empty if unknown.
    edges: Sequence[float] = ()
    is_read: bool = True  # otherwise the text is a guess, and the line may be in another script

    @classmethod
    def within(cls, text: str, box: Sequence[float]) -> "Line":
        left, top, right, bottom = box
        return cls(text, np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float))

    @property
    def height(self) -> float:
        return extent(self.corners)[1]

    @property
    def width(self) -> float:
        return extent(self.corners)[0]

    def outline(self, start: int, end: int) -> np.ndarray:
        """Return the corners [4, 2] around some characters, or the line's if their places are unknown."""
        shares = np.array([[self.edges[start]], [self.edges[end]]] if self.edges else [[0.0], [1.0]])
        first, second, third, fourth = self.corners
        return np.concatenate([first + shares * (second - first), fourth + shares * (third - fourth)])


class Page:
    """The lines of one OCR pass joined into one text, so that a word broken over two lines is found."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self.lines = list(lines)
        self.text = " ".join(line.text for line in self.lines)
        self._starts = list(accumulate((len(line.text) + 1 for line in self.lines), initial=0))

    def box(self, span: tuple[int, int], size: tuple[int, int]) -> Box:
        """Return the box around a span of `text`, inside an image of `size`."""
        first, last = (bisect_right(self._starts, place) - 1 for place in (span[0], span[1] - 1))
        points = np.concatenate(
            [
                line.outline(max(span[0] - start, 0), min(span[1] - start, len(line.text)))
                for line, start in zip(self.lines[first : last + 1], self._starts[first:], strict=False)
            ]
        )
        return box_around(points, size)


def box_around(points: np.ndarray, size: tuple[int, int]) -> Box:
    (left, top), (right, bottom) = np.floor(points.min(0)).clip(0, size), np.ceil(points.max(0)).clip(0, size)
    return int(left), int(top), int(right), int(bottom)


def extent(corners: np.ndarray) -> tuple[float, float]:
    return math.dist(corners[0], corners[1]), math.dist(corners[0], corners[3])


def crop(image: Image.Image, corners: np.ndarray) -> Image.Image:
    """Cut out a line, and turn it upright."""
    factor = int(min(extent(corners)) / (2 * HEIGHT))
    if factor > 1:  # a large line is quicker to crop once reduced
        low, high = np.floor(corners.min(0)).clip(0), np.ceil(corners.max(0)).clip(1, image.size)
        image = image.reduce(factor, tuple(np.concatenate([low, high]).astype(int).tolist()))
        corners = (corners - low) / factor
    width, height = (max(1, round(side)) for side in extent(corners))
    source = corners[[0, 3, 2, 1]].ravel().tolist()
    return image.transform((width, height), Image.Transform.QUAD, source, Image.Resampling.BICUBIC)


def reading_order(lines: Sequence[Line]) -> list[Line]:
    """Order the lines block by block, so that a nearby sign does not come between a word's halves."""
    return [line for block in _blocks(lines) for line in _by_rows(block)]


def _blocks(lines: Sequence[Line]) -> Iterator[list[Line]]:
    corners = np.array([line.corners for line in lines]).reshape(-1, 4, 2)
    low, high = corners.min(1), corners.max(1)
    heights = np.array([line.height for line in lines])
    gaps = np.maximum(low[:, None] - high, low - high[:, None]).max(2, initial=0)
    ways = corners[:, 1] - corners[:, 0]
    ways /= np.linalg.norm(ways, axis=1, keepdims=True).clip(1e-6)
    near = (gaps <= NEAR * np.minimum(heights[:, None], heights)) & (ways @ ways.T > PARALLEL)
    left = dict.fromkeys(range(len(lines)))
    while left:
        block = [next(iter(left))]
        del left[block[0]]
        for member in block:  # which grows as neighbours are found
            for other in left.keys() & np.flatnonzero(near[member]).tolist():
                block.append(other)
                del left[other]
        yield [lines[member] for member in sorted(block)]


def _by_rows(block: Sequence[Line]) -> Iterator[Line]:
    """Yield a block's lines row by row. Rows run in the direction of most of its text."""
    along = sum((line.corners[1] - line.corners[0] for line in block), np.zeros(2))
    along /= max(float(np.linalg.norm(along)), 1e-6)
    down = np.array([-along[1], along[0]])
    if sum((line.corners[3] - line.corners[0]) @ down for line in block) < 0:  # the text is mirrored
        down = -down
    rows: list[list[Line]] = []
    for line in sorted(block, key=lambda line: line.corners.mean(0) @ down):
        first = rows[-1][0] if rows else None
        if first and (line.corners - first.corners).mean(0) @ down < LEVEL * min(line.height, first.height):
            rows[-1].append(line)
        else:
            rows.append([line])
    for row in rows:
        yield from sorted(row, key=lambda line: line.corners.mean(0) @ along)
