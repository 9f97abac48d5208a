"""Cover words in an image, and encode a copy that holds nothing but pixels."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageOps

from ...core.errors import GlyphsafeError
from ..verdict import Box
from .images import open_image, opened

ATTEMPTS = 3  # at covering an image's words, each with a wider margin
MARGIN = 0.1  # of a box's shorter side
# The formats in which a copy is written, with their settings. Any other becomes a PNG.
WRITABLE: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("PNG", "TIFF", "BMP", "TGA", "JPEG2000")},
    **{name: {"quality": 95} for name in ("JPEG", "AVIF")},
    "WEBP": {"lossless": True},
}
DEEP = {"PNG": ".png", "TIFF": ".tiff"}  # those that keep over 8 bits a channel, with OpenCV's names
STILL = ("MPO", "PSD")  # whose other frames are previews or layers, which a copy drops


class RedactedCopy:
    """An image being redacted, at its original bit depth. It is encoded in the format of `target`."""

    def __init__(self, source: str | Path | Image.Image, target: Path) -> None:
        with opened(source) as image:
            if getattr(image, "n_frames", 1) > 1 and image.format not in STILL:
                raise GlyphsafeError("A copy would lose all but one of its frames: save them as files first.")
            kinds = format_of(target), "JPEG" if image.format == "MPO" else image.format
            self._kind = next((kind for kind in kinds if kind in WRITABLE), "PNG")
            self._deep = _deep_pixels(image) if self._kind in DEEP else None
        if self._deep is not None and self._deep.dtype != np.uint16 and self._kind != "TIFF":
            self._deep = None
        self._picture = open_image(source)

    def cover(self, boxes: Iterable[Box], attempt: int) -> None:
        """Fill the boxes with grey. They are not blurred, because a blur can be undone."""
        for left, top, right, bottom in (grown(box, attempt) for box in boxes):
            ImageDraw.Draw(self._picture).rectangle((left, top, right, bottom), "grey")
            if (deep := self._deep) is not None:
                grey = (float(deep[..., :3].min()) + float(deep[..., :3].max())) / 2
                area = deep[max(top, 0) : bottom + 1, max(left, 0) : right + 1]
                area[..., :3], area[..., 3:] = grey, np.iinfo(np.uint16).max

    def encode(self) -> bytes:
        """Return the file without any metadata, as EXIF, XMP or PNG text may hold the prompt."""
        if self._deep is not None:
            import cv2

            return cv2.imencode(DEEP[self._kind], self._deep)[1].tobytes()
        bare = Image.frombytes(self._picture.mode, self._picture.size, self._picture.tobytes())
        bare = bare.convert("RGB") if self._kind == "JPEG" else bare
        with io.BytesIO() as file:
            bare.save(file, self._kind, **WRITABLE[self._kind])
            return file.getvalue()


def format_of(path: Path) -> str | None:
    """Return the format that a file's name stands for."""
    return Image.registered_extensions().get(path.suffix.lower())


def _deep_pixels(image: Any) -> np.ndarray | None:
    """Return upright pixels [height, width, channels], as BGR, if a channel has more than 8 bits."""
    if image.mode.startswith("I") or image.mode == "F":
        levels = np.asarray(ImageOps.exif_transpose(image))[..., None]
        return levels.astype(np.uint16 if image.mode.startswith("I;16") else levels.dtype)
    if not (getattr(image, "filename", "") and any(";16" in str(tile[3]) for tile in image.tile)):
        return None
    import cv2  # Pillow would cut colours to 8 bits

    pixels = cv2.imdecode(np.fromfile(image.filename, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.dtype != np.uint16 or pixels.ndim != 3:
        return None
    if image.format != "PNG":  # OpenCV rotates a TIFF by itself. A PNG's channels are rotated one by one.
        return pixels
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    channels = [Image.fromarray(np.ascontiguousarray(channel)) for channel in np.moveaxis(pixels, 2, 0)]
    for channel in channels:
        channel.info["exif"] = exif.tobytes()
    return np.dstack([np.asarray(ImageOps.exif_transpose(channel)) for channel in channels])


def grown(box: Box, attempt: int) -> Box:
    """Return the box with a margin, which is wider at each further attempt."""
    left, top, right, bottom = box
    margin = 1 + round(MARGIN * 3**attempt * min(right - left, bottom - top))
    return left - margin, top - margin, right + margin, bottom + margin
