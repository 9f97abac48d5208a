"""Choosing an OCR engine."""

from collections.abc import Callable, Iterable, Sequence

from PIL import Image

from ...adapters.errors import GlyphsafeError
from .easy import EasyOCR
from .lines import Line, Page
from .rapid import RapidOCR

CHOICES = ("rapidocr", "easyocr", "both")
# A user's own OCR: from an RGB image to (text, (left, top, right, bottom)) for each line, in reading order.
OwnOCR = Callable[[Image.Image], Iterable[tuple[str, Sequence[float]]]]


class Reader:
    def __init__(
        self,
        ocr: str | OwnOCR = "rapidocr",
        languages: Sequence[str] = ("en",),
        device: str | None = None,
        paper: bool = False,
    ) -> None:
        self._engines: list[Callable[[Image.Image], Sequence[Line]]] = []
        if callable(ocr):
            self._engines.append(lambda image: [Line.within(text, box) for text, box in ocr(image)])
        elif ocr not in CHOICES:
            raise GlyphsafeError(f"There is no OCR {ocr!r}: use {', '.join(CHOICES)} or a function.")
        if ocr in ("rapidocr", "both"):
            self._engines.append(RapidOCR(languages))
        if ocr in ("easyocr", "both"):
            self._engines.append(EasyOCR(languages, device, paper))
        self.name = " and ".join(getattr(engine, "name", "a function") for engine in self._engines)

    def pages(self, image: Image.Image) -> list[Page]:
        """What each engine reads."""
        return [Page(engine(image.convert("RGB"))) for engine in self._engines]

    def __call__(self, image: Image.Image) -> str:
        return " ".join(page.text for page in self.pages(image))
