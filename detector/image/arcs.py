"""Find letters that stand on a circle, and lay them out in a straight strip for the recogniser."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from .finder import Search

AREA = 720**2  # letters are looked for in a copy of at most this many pixels
FAINT = 0.05  # an arc needs one letter with at least this score in the line finder's heat map
MAX_LETTERS, TRIES, MAX_CIRCLES = 400, 3000, 4
MIN_LETTERS = 4
MIN_SWEEP = math.radians(45)  # the line finder reads a gentler curve
# In letter sizes: how far off its circle a letter may lie, and the margin that a strip gets.
OFF, MARGIN = 0.22, 0.18
HEIGHT = 48


class Letters(NamedTuple):
    centres: np.ndarray  # [letters, 2]
    sizes: np.ndarray
    inks: np.ndarray  # their brightness
    outlines: list[np.ndarray]  # each [points, 2]


@dataclass(frozen=True)
class Arc:
    strip: Image.Image  # clockwise, with the outside of the circle at the top
    box: tuple[float, float, float, float]


def arcs(image: Image.Image, found: Search, read: Sequence[np.ndarray]) -> Iterator[Arc]:
    """Yield each run of letters on a circle. Those inside the boxes in `read` are straight already."""
    import cv2

    if found.heat.max() < FAINT:
        return
    scale = min(1, math.sqrt(AREA / (found.searched.width * found.searched.height)))
    small = found.searched.resize([max(3, round(side * scale)) for side in found.searched.size])
    letters, back = _letters(small), np.divide(image.size, small.size)
    outlines = [(corners / back).astype(np.float32) for corners in read]
    free = np.array(
        [
            all(cv2.pointPolygonTest(outline, centre, False) < 0 for outline in outlines)
            for centre in letters.centres.tolist()
        ],
        bool,
    )
    heat = cv2.dilate(cv2.resize(found.heat, small.size), np.ones((9, 9)))
    warm = heat[tuple(letters.centres.astype(int).T[::-1])] >= FAINT
    for _ in range(MAX_CIRCLES):
        if not (circle := _best_circle(letters, free, warm)):
            return
        centre, members = circle
        free[members] = False
        for run in _runs(letters, centre, members):
            yield _unrolled(image, letters, centre, run, back)


def _letters(image: Image.Image) -> Letters:
    """Return the regions of even brightness (MSER) that are shaped like letters, less any nested ones."""
    import cv2

    grey = np.asarray(image.convert("L"))
    finder = cv2.MSER.create(delta=12, min_area=20, max_area=max(grey.size // 25, 21), max_variation=0.4)
    kept: list[tuple[Sequence[float], float, float, np.ndarray]] = []
    taken = np.zeros(grey.shape, bool)
    for points in sorted(finder.detectRegions(cv2.GaussianBlur(grey, (3, 3), 0))[0], key=len, reverse=True):
        place = points[:, 1], points[:, 0]
        if taken[place].mean() > 0.5:
            continue
        centre, sides, _ = cv2.minAreaRect(outline := cv2.convexHull(points))
        size = max(sides)
        if not 8 <= size <= max(grey.shape) / 4 or min(sides) < size / 14:
            continue
        cv2.fillConvexPoly(taken.view(np.uint8), outline, 1)
        if len(kept) < MAX_LETTERS:
            kept.append((centre, size, float(np.median(grey[place])), outline[:, 0]))
    centres, sizes, inks = (np.array([letter[part] for letter in kept], float) for part in range(3))
    centres = centres.reshape(-1, 2).clip(0, np.subtract(image.size, 1))
    return Letters(centres, sizes, inks, [letter[3] for letter in kept])


def _best_circle(
    letters: Letters, free: np.ndarray, warm: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Find the circle through the most similar letters, by RANSAC. Return its centre and their indices."""
    points, sizes, inks = letters.centres, letters.sizes, letters.inks
    if free.sum() < MIN_LETTERS or not (free & warm).any():
        return None
    alike = (np.abs(np.log(sizes[:, None] / sizes)) < 0.55) & (np.abs(inks[:, None] - inks) < 45)
    near = alike & free & (np.linalg.norm(points[:, None] - points, axis=2) < 12 * sizes[:, None])
    # Each try is the circle through a letter that the line finder noticed, and two others like it.
    rng = np.random.default_rng(0)
    first = rng.choice(np.flatnonzero(free & warm), TRIES)
    others = [(rng.random((TRIES, len(points)), np.float32) * near[first]).argmax(1) for _ in range(2)]
    chords = np.stack([points[other] - points[first] for other in others], 1)
    sound = np.abs(np.linalg.det(chords)) > 1
    first, chords = first[sound], chords[sound]
    offsets = np.linalg.solve(chords, (chords**2).sum(2, keepdims=True) / 2)[..., 0]
    centres, radii = points[first] + offsets, np.linalg.norm(offsets, axis=1)
    off = np.abs(np.linalg.norm(points - centres[:, None], axis=2) - radii[:, None]) / sizes[first, None]
    on = alike[first] & (off < OFF)
    scores = (on * free * (1 - off / (2 * OFF)) * (1 + warm)).sum(1)
    scores[
        (radii < 1.2 * sizes[first]) | (radii > 30 * sizes[first]) | ((on & free).sum(1) < MIN_LETTERS)
    ] = 0
    if not scores.any():
        return None
    members = np.flatnonzero(on[scores.argmax()])
    ones = np.ones((len(members), 1))
    terms, squares = np.hstack([2 * points[members], ones]), (points[members] ** 2).sum(1)
    return np.linalg.lstsq(terms, squares, rcond=None)[0][:2], members


def _runs(letters: Letters, centre: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the letters clockwise from the widest gap. A badge has two texts, so the next gap cuts too."""
    angles = _angles(letters.centres[members], centre)
    members, angles = members[angles.argsort()], np.sort(angles)
    gaps = np.diff(angles, append=angles[0] + 2 * math.pi)
    members, gaps = np.roll(members, -1 - gaps.argmax()), np.roll(gaps, -1 - gaps.argmax())[:-1]
    cut = int(gaps.argmax()) + 1
    runs = [(members, gaps)]
    if gaps.max() > 1.6 * np.median(gaps):
        runs += [(members[:cut], gaps[: cut - 1]), (members[cut:], gaps[cut:])]
    yield from (run for run, steps in runs if len(run) >= MIN_LETTERS and steps.sum() >= MIN_SWEEP)


def _unrolled(
    image: Image.Image, letters: Letters, centre: np.ndarray, run: np.ndarray, back: np.ndarray
) -> Arc:
    import cv2

    size = float(np.median(letters.sizes[run]))
    reach = [np.linalg.norm(letters.outlines[at] - centre, axis=1) for at in run]
    inner = np.percentile([radii.min() for radii in reach], 20) - MARGIN * size
    outer = np.percentile([radii.max() for radii in reach], 80) + MARGIN * size
    radius, (start, end) = (inner + outer) / 2, _angles(letters.centres[run[[0, -1]]], centre)
    sweep = (end - start) % (2 * math.pi)
    # A letter at either end may have been missed, so the strip runs on a little.
    more = min(sweep / (len(run) - 1) + size / radius, math.pi - sweep / 2)
    length = round((sweep + 2 * more) * radius * HEIGHT / (outer - inner))
    angles, radii = np.linspace(start - more, start + sweep + more, length), np.linspace(outer, inner, HEIGHT)
    places = (centre + radii[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], 1)) * back
    low, high = places.min((0, 1)).clip(0, np.subtract(image.size, 1)), places.max((0, 1)).clip(1, image.size)
    box = int(low[0]), int(low[1]), math.ceil(high[0]), math.ceil(high[1])
    # The image is first reduced to the strip's resolution, since remap does not anti-alias.
    factor = max(1, int((outer - inner) * back[0] / HEIGHT))
    places = ((places - box[:2]) / factor).astype(np.float32)
    pixels = np.asarray(image.reduce(factor, box))
    strip = cv2.remap(
        pixels, places[..., 0], places[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return Arc(Image.fromarray(_closed_up(strip, float(np.median(letters.inks[run])))), box)


def _closed_up(strip: np.ndarray, ink: float) -> np.ndarray:
    """Narrow the gaps in a strip [height, length, 3], as the recogniser drops letters that are far apart."""
    grey = np.asarray(Image.fromarray(strip).convert("L"), float)[HEIGHT // 8 : -HEIGHT // 8]
    blank = (np.abs(grey - ink) > 0.6 * abs(np.median(grey) - ink)).all(0)
    gaps = np.flatnonzero(np.diff(blank, prepend=False, append=False)).reshape(-1, 2)
    usual, kept = np.median(np.diff(gaps[1:-1])) if len(gaps) > 2 else HEIGHT, np.ones(len(blank), bool)
    for start, end in gaps:
        half = HEIGHT // (4 if end - start > max(1.7 * usual, HEIGHT / 5) else 16)
        kept[start + half : max(end - half, 0)] = False
    return strip[:, kept]


def _angles(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.arctan2(*(points - centre).T[::-1])
