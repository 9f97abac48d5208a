"""These types hold the text that OCR has read, and where in the image each character lies."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ..verdict import Box


@dataclass(frozen=True)
class Line:
    text: str
    corners: np.ndarray  # [4, 2]: the top and the end of the line lie between the first two, then clockwise
    # Where each character starts, and the last one ends, as shares of the line's length. Empty if unknown.
    edges: Sequence[float] = ()

    @classmethod
    def within(cls, text: str, box: Sequence[float]) -> "Line":
        left, top, right, bottom = box
        return cls(text, np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float))

    @property
    def height(self) -> float:
        return math.dist(self.corners[0], self.corners[3])

    def outline(self, start: int, end: int) -> np.ndarray:
        """Return the corners [4, 2] around some characters, or the line's if their places are unknown."""
        shares = np.array([[self.edges[start]], [self.edges[end]]] if self.edges else [[0.0], [1.0]])
        first, second, third, fourth = self.corners
        return np.concatenate([first + shares * (second - first), fourth + shares * (third - fourth)])


class Page:
    """A page joins the lines of one reading, so that a word may run on from one line to the next."""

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
        ).clip(0, size)
        (left, top), (right, bottom) = np.floor(points.min(0)), np.ceil(points.max(0))
        return int(left), int(top), int(right), int(bottom)
