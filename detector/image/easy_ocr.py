"""Read an image with EasyOCR."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...core.errors import GlyphsafeError, first_line
from ..languages import language
from .lines import Line


class EasyOCR:
    name = "EasyOCR"

    def __init__(
        self, languages: Sequence[str], device: str | None, paper: bool = False, offline: bool = False
    ) -> None:
        import easyocr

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
        yield [Line(text, np.array(corners, float)) for corners, text, _ in found if text.strip()]
