"""A `Reader` reads images with the OCR engines that the user chose."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...core.errors import GlyphsafeError
from ..languages import language
from ..verdict import Box
from . import tesseract
from .easy_ocr import EasyOCR
from .images import views
from .lines import Line, Page, box_around
from .rapid_ocr import RapidOCR

PROTOCOLS = ("glyphsafe", "paper")
LIBRARIES = {"rapidocr": ["rapidocr"], "easyocr": ["easyocr"], "both": ["rapidocr", "easyocr"]}
# A user's own OCR: from an RGB image to (text, (left, top, right, bottom)) for each line, in reading order.
OwnOCR = Callable[[Image.Image], Iterable[tuple[str, Sequence[float]]]]
RAPID_SCRIPTS = ("LATIN", "CJK", "KANA")
SMALLEST = 12  # pixels: the height of the lowest line that Tesseract is given
# Image models scatter small gibberish over backgrounds. So a line counts as unread only from this share of
# the image's shorter side, within these bounds in pixels, and only if it is longer than one letter.
PROMINENT, PROMINENT_BOUNDS, ONE_LETTER = 0.02, (20, 40), 1.25
HUGE, ONE_OBJECT = 0.5, 1.8  # it takes a photograph's subject for a letter, so such a line must be longer
COVERED = 0.6  # the share of a line that other readings must cover, to stand for it


class UnknownScript(GlyphsafeError):
    """RapidOCR lacks the letters of a language."""


class Reading(NamedTuple):
    pages: list[Page]
    unread: list[Box]  # lettering that was found, but that nothing could read


def choose_ocr(ocr: str | OwnOCR | None, protocol: str) -> str | OwnOCR:
    if protocol not in PROTOCOLS:
        raise GlyphsafeError(f"There is no protocol {protocol!r}: use {' or '.join(PROTOCOLS)}.")
    if protocol == "paper" and ocr not in (None, "easyocr"):
        raise GlyphsafeError("--protocol paper reads with EasyOCR: leave out --ocr.")
    if ocr is not None and not callable(ocr) and ocr not in LIBRARIES:
        raise GlyphsafeError(f"There is no OCR {ocr!r}: use {', '.join(LIBRARIES)} or a function.")
    return ocr or ("easyocr" if protocol == "paper" else "rapidocr")


class Reader:
    """`languages` are those whose words must be measured, by `texts`. `read` takes any language."""

    def __init__(
        self,
        ocr: str | OwnOCR | None = None,
        languages: Sequence[str] = ("en",),
        device: str | None = None,
        protocol: str = "glyphsafe",
    ) -> None:
        chosen = choose_ocr(ocr, protocol)
        self._engines: list[Callable[[Image.Image, int], Iterator[list[Line]]]]
        self.identity: list[str] | None = None  # equal for two readers only if they should read alike
        if callable(chosen):
            self._engines = [lambda image, _: iter([[Line.within(text, box) for text, box in chosen(image)]])]
        else:
            for code in languages if chosen == "rapidocr" else ():
                if language(code).script not in RAPID_SCRIPTS:
                    raise UnknownScript(f"RapidOCR cannot read the script of {code}: use --ocr easyocr.")
            self._engines = [
                RapidOCR() if library == "rapidocr" else EasyOCR(languages, device, protocol == "paper")
                for library in LIBRARIES[chosen]
            ]
            self.identity = [chosen, protocol, *languages, *map(version, LIBRARIES[chosen])]
        self.name = " and ".join(getattr(engine, "name", "a function") for engine in self._engines)

    def read(self, image: Image.Image) -> Reading:
        """Return every reading of the image, on each background. Checking uses this, to miss nothing."""
        shown, readings, doubtful = views(image), list[list[Line]](), list[Line]()
        for view in shown:
            own = [lines for engine in self._engines for lines in engine(view, len(shown))]
            places = [line for lines in own for line in lines if not line.text and not line.is_read]
            places = [line for line in places if min(line.width, line.height) >= SMALLEST]
            other = list(tesseract.readings(view, places, self._models)) if places and self._models else []
            readings += _without_guesses(own, other) + _without_guesses(other, own + other)
            doubtful += [line for line in places if _is_prominent(line, image)]
        read = [line for lines in readings for line in lines if line.is_read]
        unread = (box_around(line.corners, image.size) for line in doubtful if not _is_covered(line, read))
        return Reading([Page(lines) for lines in readings if lines], list(dict.fromkeys(unread)))

    @cached_property
    def _models(self) -> list[str]:
        return tesseract.installed()

    def texts(self, image: Image.Image) -> list[str]:
        """Return each engine's likeliest reading, for measuring."""
        return [Page(next(engine(image.convert("RGB"), 1))).text for engine in self._engines]

    def __call__(self, image: Image.Image) -> str:
        return " ".join(self.texts(image))


def _without_guesses(readings: list[list[Line]], others: list[list[Line]]) -> list[list[Line]]:
    """Drop the lines that are empty, or are only a guess at what one of `others` has read."""
    better = [line for lines in others for line in lines if line.is_read]
    return [
        [it for it in lines if it.text and (it.is_read or not _is_covered(it, better))] for lines in readings
    ]


def _is_prominent(line: Line, image: Image.Image) -> bool:
    short, long = sorted((line.width, line.height))
    aspect = ONE_OBJECT if short >= HUGE * min(image.size) else ONE_LETTER
    return short >= np.clip(PROMINENT * min(image.size), *PROMINENT_BOUNDS) and long >= aspect * short


def _is_covered(line: Line, others: Sequence[Line]) -> bool:
    import cv2

    own, *rest = (cv2.convexHull(it.corners.astype(np.float32)) for it in (line, *others))
    shared = [cv2.intersectConvexConvex(own, other)[0] for other in rest]
    return max(shared, default=0) >= COVERED * cv2.contourArea(own)
