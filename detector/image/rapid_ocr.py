"""Read an image with RapidOCR's two models: the finder locates lines, and the recogniser reads each."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...core.errors import GlyphsafeError, first_line
from ..verdict import Box
from .arcs import arcs
from .doubt import is_certain, is_chance, is_read, is_words
from .finder import LineFinder, Search, as_bgr, is_lettering, specks
from .lines import HEIGHT, Line, crop, extent, reading_order

LONGEST = 40_000  # a line's greatest length, in the recogniser's pixels
SPECK = 96  # the shorter side to which a speck is enlarged
# An image this low and wide is one line already; finding the line would cost more than reading it.
STRIP_ASPECT = 4
# The recogniser loses the spaces between letters as wide as the miniature's, so a strip is narrowed first.
SQUEEZE = 2 / 3
# Thresholds on the recogniser's confidence.
SURE = 0.99  # above this, no other rotation is tried
PLAIN = 0.97  # below this, the line may be mirrored, or be part of an arc
DOUBTFUL = 0.75  # below this, a strip is not taken for one line, and a mirrored or curved read is dropped
FLOOR = 0.4  # below this, it is not text at all
UPRIGHT = 0.05  # a bonus for upright text over rotated text
# By default the finder looks at only 1,000 candidate regions, mostly not text, and silently drops the rest.
SETTINGS = {"Global.log_level": "error", "Det.limit_side_len": 32, "Det.max_candidates": 10**9}
SETTINGS |= {"Det.score_mode": "slow"}  # by its outline, as Arabic fills too little of a rectangle
THREADS = "EngineConfig.onnxruntime.intra_op_num_threads"


class Attempt(NamedTuple):
    confidence: float  # with the bonus for upright text
    line: Line
    is_certain: bool


def _attempt(confidence: float, line: Line, turned: bool = False, bonus: float = 0.0) -> Attempt:
    trusted = not (turned and is_chance(line, confidence))
    graded = replace(line, is_read=trusted and is_read(line, confidence))
    return Attempt(confidence + bonus, graded, trusted and is_certain(line, confidence))


class RapidOCR:
    name = "RapidOCR"

    def __init__(self) -> None:
        import onnxruntime  # noqa: F401 (so that its absence is named)
        import rapidocr

        try:
            # Its models are used directly: its own pipeline reports some failures as "no text".
            engine = rapidocr.RapidOCR(
                params=SETTINGS | {THREADS: int(os.environ.get("OMP_NUM_THREADS") or -1)}
            )
            self._find, self._recognise = LineFinder(engine._load_det_model()), engine._load_rec_model()
        except Exception as error:  # a damaged model raises many kinds
            raise GlyphsafeError(
                f"RapidOCR's models did not load ({first_line(error)}): reinstall rapidocr."
            ) from error

    def __call__(self, image: Image.Image, views: int = 1) -> Iterator[list[Line]]:
        """Yield the likeliest reading and then, where that is in doubt, any other.

        The last has no text: it holds the lines that may be in a script which this OCR lacks.
        `views` is how many versions of this image will be read (see `images.views`). They share one budget.
        """
        strip = []
        if image.height <= HEIGHT and image.width >= STRIP_ASPECT * image.height:
            confidence, text, edges = self._read(image, SQUEEZE)
            whole = _attempt(confidence, replace(Line.within(text, (0, 0, *image.size)), edges=edges))
            strip = [whole.line] if text else []
            if confidence >= DOUBTFUL:
                yield strip
            # A strip may be mostly blank, so a sure word need not fill it.
            if confidence + UPRIGHT >= 1 and (whole.is_certain or is_words(text)):
                return  # otherwise it may be upside down, or be several lines after all
        found = self._find(image, views)
        attempts = [self._best(image, corners) for corners in found.boxes]
        yield (lines := _in_order(attempts)) or strip
        # The finder may chop letters off text that lies on its side, so the image is searched rotated too.
        across, down = sum((np.abs(line.corners[1] - line.corners[0]) for line in lines), np.zeros(2))
        if down > across and any(len(line.text) <= 2 for line in lines):
            turned = self._find(image.transpose(Image.Transpose.ROTATE_90), views).boxes
            yield self._lines(
                image, [np.roll([(image.width - y, x) for x, y in box], 1, 0) for box in turned]
            )

        yield self._mirrored(image, attempts)
        yield self._lines(
            image, [corners for box in specks(image, found) for corners in self._within(image, box)]
        )
        yield from self._curved(image, found, attempts)
        read = [it.line.corners for it in attempts if it.confidence >= DOUBTFUL and len(it.line.text) > 1]
        small = [self._best(image, corners) for corners in self._find.small_lines(image, found, read)]
        # Close up, many shapes read as single letters, and a few of those could be joined into a word.
        if small := [attempt for attempt in small if len(attempt.line.text) > 1]:
            yield _in_order(small)
            yield self._mirrored(image, small)
        doubtful = (corners for corners, it in zip(found.boxes, attempts, strict=True) if not it.is_certain)
        yield [
            Line("", corners, is_read=False) for corners in doubtful if is_lettering(image, found, corners)
        ]

    def _lines(self, image: Image.Image, boxes: Sequence[np.ndarray]) -> list[Line]:
        return _in_order([self._best(image, corners) for corners in boxes])

    def _mirrored(self, image: Image.Image, attempts: Sequence[Attempt]) -> list[Line]:
        """Return the lines as a mirror shows them, if any reads better so."""
        better = {}
        for number, (confidence, line, _) in enumerate(attempts):
            if confidence < PLAIN + UPRIGHT and line.width > 1.5 * line.height:
                for corners in (line.corners[[1, 0, 3, 2]], line.corners[::-1]):
                    surer, text, edges = self._read(crop(image, corners))
                    if surer > max(confidence - UPRIGHT, DOUBTFUL):
                        better[number] = _attempt(surer, Line(text, corners, edges), turned=True)
                        confidence = surer + UPRIGHT
        return _in_order(list(better.values()))

    def _within(self, image: Image.Image, box: Box) -> list[np.ndarray]:
        """Return the corners of the lines in a small part of the image, which is searched by itself."""
        part = image.crop(box)
        return [corners + box[:2] for corners in self._find(part, scale=SPECK / min(part.size)).boxes]

    def _curved(self, image: Image.Image, found: Search, attempts: Sequence[Attempt]) -> Iterator[list[Line]]:
        """Yield each arc's text. It is read both ways, since a lower arc runs anticlockwise."""
        straight = [
            line.corners
            for confidence, line, _ in attempts
            if confidence >= PLAIN + UPRIGHT and len(line.text) > 3
        ]
        for arc in arcs(image, found, straight):
            reads = [self._read(strip)[:2] for strip in (arc.strip, arc.strip.rotate(180))]
            for confidence, text in reads:
                if len(text) > 2 and confidence >= max(DOUBTFUL, max(reads)[0] - 2 * UPRIGHT):
                    least = PLAIN - UPRIGHT * is_words(text)
                    yield [replace(Line.within(text, arc.box), is_read=confidence >= least)]

    def _best(self, image: Image.Image, corners: np.ndarray) -> Attempt:
        """Read a box in each rotation that its shape allows, and return the most confident read."""
        width, height = extent(corners)
        tall = height > 1.5 * width
        attempts = []
        for turn in (0, 2) if width > 1.5 * height else (3, 1, 0) if tall else (0, 3, 1, 2):
            turned = np.roll(corners, turn, axis=0)
            confidence, text, edges = self._read(crop(image, turned))
            attempts.append(_attempt(confidence, Line(text, turned, edges), turn != 0, UPRIGHT * (turn == 0)))
            if turn == 0 and confidence >= SURE:
                break
        if tall and (row := _unstacked(crop(image, corners))):
            confidence, text, _ = self._read(row)
            attempts.append(_attempt(confidence, Line(text, np.roll(corners, 3, axis=0))))
        return max(attempts, key=lambda attempt: attempt.confidence)

    def _read(self, strip: Image.Image, squeeze: float = 1.0) -> tuple[float, str, list[float]]:
        from rapidocr.ch_ppocr_rec import TextRecInput

        width = max(1, round(squeeze * HEIGHT * strip.width / strip.height))
        if width > LONGEST:
            raise GlyphsafeError("A line of the image is too long to read: cut the image into parts.")
        result = self._recognise(TextRecInput([as_bgr(strip.resize((width, HEIGHT)))], True))
        # It returns stacked letters in their full-width forms.
        text = " ".join(unicodedata.normalize("NFKC", result.txts[0]).split())
        return result.scores[0], text, _edges(text, result.word_results[0])


def _in_order(attempts: Sequence[Attempt]) -> list[Line]:
    return reading_order([attempt.line for attempt in attempts if _is_text(attempt)])


def _is_text(attempt: Attempt) -> bool:
    """Tell whether a read is sure enough to be text. Emblems are often read as one Chinese character."""
    text = attempt.line.text
    return text != "" and attempt.confidence >= (FLOOR if len(text) > 1 or text.isascii() else SURE)


def _unstacked(column: Image.Image) -> Image.Image | None:
    """Lay out a column of upright letters side by side, or return None if it has fewer than three."""
    column = column.resize((HEIGHT, round(HEIGHT * column.height / column.width)))
    grey = np.asarray(column.convert("L"), float)
    ink = np.abs(grey - np.median(grey[:, [2, -3]], axis=1, keepdims=True))[:, 3:-3].max(1)
    runs = np.flatnonzero(np.diff(ink > ink.max() / 2, prepend=False, append=False)).reshape(-1, 2)
    middles = [int(top + bottom) // 2 for top, bottom in runs if bottom - top > HEIGHT / 4]
    if len(middles) < 3:
        return None
    pitch = int(np.median(np.diff(middles)))
    row = Image.new("RGB", (HEIGHT * len(middles), pitch))
    for place, middle in enumerate(middles):
        top = min(max(middle - pitch // 2, 0), column.height - pitch)
        row.paste(column.crop((0, top, HEIGHT, top + pitch)), (HEIGHT * place, 0))
    return row


def _edges(text: str, placed: Any) -> list[float]:
    """Return where each character starts, as a fraction of the line. Spaces are placed by interpolation."""
    centres = [(column + 0.5) / placed.line_txt_len for word in placed.word_cols for column in word]
    places = [place + 0.5 for place, letter in enumerate(text) if letter != " "]
    if not centres or len(centres) != len(places):
        return []
    return [0.0, *np.interp(range(1, len(text)), places, centres).clip(0, 1).tolist(), 1.0]
