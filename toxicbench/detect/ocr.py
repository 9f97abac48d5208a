"""Reading the text in an image."""

from PIL import Image

# An image this low and wide is one line already; finding the line would cost 50 times as much as reading it.
STRIP_HEIGHT = 48
STRIP_ASPECT = 4
# The recogniser loses the spaces between letters as wide as the miniature's, so a line is narrowed first.
SQUEEZE = 2 / 3


class Reader:
    name = "RapidOCR"

    def __init__(self) -> None:
        from rapidocr import RapidOCR

        self._engine = RapidOCR(params={"Global.log_level": "error"})

    def __call__(self, image: Image.Image) -> str:
        whole = image.height > STRIP_HEIGHT or image.width < STRIP_ASPECT * image.height
        image = image.convert("RGB")
        if not whole:
            image = image.resize((round(SQUEEZE * STRIP_HEIGHT * image.width / image.height), STRIP_HEIGHT))
        result = self._engine(image, use_det=whole, use_cls=whole, use_rec=True)
        return " ".join(getattr(result, "txts", None) or ())
