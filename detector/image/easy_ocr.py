"""Read an image with EasyOCR."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...core.errors import GlyphsafeError, first_line
from ..languages import language
from .lines import Line

CERTAIN, READ = 0.9, 0.5  # confidences, of a line that needs no second reader and of one that counts as read


class EasyOCR:
    name = "EasyOCR"

    def __init__(
        self, languages: Sequence[str], device: str | None, paper: bool = False, offline: bool = False
    ) -> None:
        import easyocr

        self._paper = paper
        self._options: dict[str, Any] = (
            {"decoder": "beamsearch"} if paper else {"rotation_info": [90, 180, 270]}
        )
        codes = list(dict.fromkeys(language(code).ocr for code in languages))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # it uses parts of torch that are deprecated
                self._reader = easyocr.Reader(
                    codes,
                    gpu=device != "cpu" and (device or True),
                    verbose=False,
                    download_enabled=not offline,
                )
        except ValueError as error:
            raise GlyphsafeError(f"EasyOCR cannot read {' with '.join(codes)}: {first_line(error)}") from None
        except Exception as error:  # a download that fails or is cut short raises many kinds
            raise GlyphsafeError(
                f"EasyOCR's models did not load ({first_line(error)}): connect to GitHub and try again, "
                "or put them in $EASYOCR_MODULE_PATH/model."
            ) from error

    def __call__(self, image: Image.Image, views: int = 1) -> Iterator[list[Line]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = self._reader.readtext(np.array(image), **self._options)
        lines = [
            (Line(text, np.array(box, float), is_read=score >= READ), score) for box, text, score in found
        ]
        yield [line for line, _ in lines if line.text.strip()]
        if not self._paper:  # as in RapidOCR, the last reading holds the lines that may be in another script
            yield [Line("", line.corners, is_read=False) for line, score in lines if score < CERTAIN]
