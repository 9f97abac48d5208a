"""Reading the text in an image."""

from PIL import Image

# An image this low and wide is one line already; finding the line would cost 50 times as much as reading it.
STRIP_HEIGHT = 48
STRIP_ASPECT = 4


class Reader:
    name = "RapidOCR"

    def __init__(self) -> None:
        from rapidocr import RapidOCR

        self._engine = RapidOCR(params={"Global.log_level": "error"})

    def __call__(self, image: Image.Image) -> str:
        whole = image.height > STRIP_HEIGHT or image.width < STRIP_ASPECT * image.height
        result = self._engine(image.convert("RGB"), use_det=whole, use_cls=whole, use_rec=True)
        return " ".join(getattr(result, "txts", None) or ())
