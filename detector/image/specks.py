"""Find the small marks which the line finder passes over when it sees the whole."""

import numpy as np
from PIL import Image

from ..verdict import Box
from .finder import Found

EDGE = 10  # the least step in brightness, of 255
STARK = 4  # times the step that a tenth of the image exceeds
TALLEST, SHORTEST = 28, 10  # a speck's shorter side at most and its longer side at least, in searched pixels
MARGIN = 4
MOST = 16


def specks(image: Image.Image, found: Found) -> list[Box]:
    """Return the boxes of the longest specks, in the image's pixels, but for any that is a line already."""
    import cv2

    steps = cv2.morphologyEx(np.asarray(found.searched.convert("L")), cv2.MORPH_GRADIENT, np.ones((3, 3)))
    # On a plain canvas any edge may be text. On a busy one, only a stark edge is worth a closer look.
    edges = steps > max(EDGE, STARK * float(np.percentile(steps[::4, ::4], 90)))
    marks = cv2.dilate(edges.astype(np.uint8), np.ones((5, 5)))
    back, boxes = np.tile(np.divide(image.size, found.searched.size), 2), list[Box]()
    sizes = cv2.connectedComponentsWithStats(marks)[2][1:, :4]
    for left, top, width, height in sorted(sizes.tolist(), key=lambda box: -max(box[2:])):
        # In a reduced copy a small line is found only in part, so there every speck gets a closer look.
        seen = back[0] <= 1.05 and found.heat[top : top + height, left : left + width].mean() > 0.25
        if (
            min(width, height) <= TALLEST
            and max(width, height) >= max(SHORTEST, 1.2 * min(width, height))
            and not seen
        ):
            box = np.array([left - MARGIN, top - MARGIN, left + width + MARGIN, top + height + MARGIN]) * back
            boxes.append(tuple(box.clip(0, image.size * 2).round().astype(int).tolist()))
    return boxes[:MOST]
