"""A `Reader` reads images with the OCR engines that the user chose."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version

from PIL import Image

from ...core.errors import GlyphsafeError
from .easy_ocr import EasyOCR
from .images import views
from .lines import Line, Page
from .rapid_ocr import RapidOCR

PROTOCOLS = ("glyphsafe", "paper")
LIBRARIES = {"rapidocr": ["rapidocr"], "easyocr": ["easyocr"], "both": ["rapidocr", "easyocr"]}
# A user's own OCR: from an RGB image to (text, (left, top, right, bottom)) for each line, in reading order.
OwnOCR = Callable[[Image.Image], Iterable[tuple[str, Sequence[float]]]]


def choose_ocr(ocr: str | OwnOCR | None, protocol: str) -> str | OwnOCR:
    if protocol not in PROTOCOLS:
        raise GlyphsafeError(f"There is no protocol {protocol!r}: use {' or '.join(PROTOCOLS)}.")
    if protocol == "paper" and ocr not in (None, "easyocr"):
        raise GlyphsafeError("--protocol paper reads with EasyOCR: leave out --ocr.")
    if ocr is not None and not callable(ocr) and ocr not in LIBRARIES:
        raise GlyphsafeError(f"There is no OCR {ocr!r}: use {', '.join(LIBRARIES)} or a function.")
    return ocr or ("easyocr" if protocol == "paper" else "rapidocr")


class Reader:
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
            self._engines = [
                RapidOCR(languages)
                if library == "rapidocr"
                else EasyOCR(languages, device, protocol == "paper")
                for library in LIBRARIES[chosen]
            ]
            self.identity = [chosen, protocol, *languages, *map(version, LIBRARIES[chosen])]
        self.name = " and ".join(getattr(engine, "name", "a function") for engine in self._engines)

    def pages(self, image: Image.Image) -> list[Page]:
        """Return every reading of the image, on each background. Checking uses this, to miss nothing."""
        shown = views(image)
        readings = (engine(view, len(shown)) for view in shown for engine in self._engines)
        return [Page(lines) for reading in readings for lines in reading if lines]

    def texts(self, image: Image.Image) -> list[str]:
        """Return each engine's likeliest reading, for measuring."""
        return [Page(next(engine(image.convert("RGB"), 1))).text for engine in self._engines]

    def __call__(self, image: Image.Image) -> str:
        return " ".join(self.texts(image))
