"""Put lines of text into the order in which a person would read them."""

from collections.abc import Iterator, Sequence

import numpy as np

from .lines import Line

# In heights of the smaller line: the widest gap inside a block, and the most that two of one row are offset.
NEAR, LEVEL = 1.2, 0.4
PARALLEL = 0.85  # the cosine of the angle between two lines of one block


def reading_order(lines: Sequence[Line]) -> list[Line]:
    """Order the lines block by block, so that a sign beside a broken word does not part its halves."""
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
