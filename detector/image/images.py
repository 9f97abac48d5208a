"""Open an image as a viewer would show it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps, PngImagePlugin, UnidentifiedImageError

from ...core.errors import GlyphsafeError, first_line

MAX_BYTES = 200_000_000
MAX_PIXELS = 64_000_000
MAX_FRAMES = 200
# Of 255: ink that is invisible on a black background, ink invisible on white, and alpha that hides a pixel.
DARK, LIGHT, HIDING = 70, 185, 64

Image.init()
# EPS, and IPTC which can wrap it, are left out as Pillow would run Ghostscript. It cannot decode the rest.
FORMATS = tuple(
    name for name in Image.ID if name not in ("EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
)
# ComfyUI saves its whole workflow in a PNG. Pillow's limit on a file's total text still applies.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

Source = str | Path | IO[bytes] | Image.Image


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """Open an image by its content. Any fault in decoding it inside the block becomes a GlyphsafeError."""
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        if isinstance(source, str | Path):
            _check_file(Path(source))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(source, formats=FORMATS)
        with image:
            yield image
    except UnidentifiedImageError:
        raise GlyphsafeError("This file cannot be decoded as an image: save it as PNG or JPEG.") from None
    except Image.DecompressionBombError:
        raise GlyphsafeError(f"The image is over the limit of {MAX_PIXELS:,} pixels.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise GlyphsafeError(f"The image could not be opened: {first_line(error)}") from None


def open_image(source: Source) -> Image.Image:
    """Return the image rotated by its EXIF tag, as RGB, or as RGBA if any of it is transparent."""
    with opened(source) as image:
        return _upright(image)


def open_frames(source: Source) -> Iterator[Image.Image]:
    """Yield each frame, page or icon size of a file, converted as `open_image` does."""
    with opened(source) as image:
        yield _upright(image)
        yield from map(_upright, _other_frames(image))


def _other_frames(image: Any) -> Iterator[Image.Image]:
    count = image.ico.nb_items if image.format == "ICO" else getattr(image, "n_frames", 1)
    if image.format == "PSD":  # which opens flattened
        return
    if count > MAX_FRAMES:
        raise GlyphsafeError(f"The image is over the limit of {MAX_FRAMES} frames.")
    if image.format == "ICO":
        yield from map(image.ico.frame, range(1, count))
    elif image.format == "ICNS":
        yield from map(image.icns.getimage, image.icns.itersizes())
    elif count > 1:
        first = image.tell()
        try:
            for number in (number for number in range(count) if number != first):
                image.seek(number)
                yield image
        finally:
            image.seek(first)  # it may be the caller's own


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise GlyphsafeError("No image was found in this folder." if path.is_dir() else "No such file.")
    if path.stat().st_size > MAX_BYTES:
        raise GlyphsafeError(f"The file is over the limit of {MAX_BYTES:,} bytes.")


def _upright(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format == "EPS":
        raise UnidentifiedImageError
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I") or upright.mode == "F":  # Pillow would clip 16 bits to white
        levels = np.nan_to_num(np.asarray(upright, np.float32), posinf=0, neginf=0)
        levels -= levels.min()
        upright = Image.fromarray((levels * (255 / max(float(levels.max()), 1e-6))).astype(np.uint8))
    mode = "RGBA" if upright.has_transparency_data else "RGB"
    upright = upright if upright.mode == mode else upright.convert(mode)  # which would copy a large image
    if mode == "RGBA" and upright.getchannel("A").getextrema() == (255, 255):
        upright = upright.convert("RGB")
    upright.format = image.format
    return upright


def views(image: Image.Image) -> list[Image.Image]:
    """Return an RGB or RGBA image as it may be shown: on white, on black, and without its alpha channel.

    A view that can show nothing more than the others is left out.
    """
    if image.mode != "RGBA":
        return [image]
    grey, alpha = image.convert("L"), image.getchannel("A")
    levels = np.flatnonzero(grey.histogram(alpha))
    light, dark = (levels > LIGHT).any(), (levels < DARK).any()
    shown = [
        Image.new("RGB", image.size, page)
        for page in ["white"] * int(dark or not light) + ["black"] * int(light)
    ]
    for page in shown:
        page.paste(image, mask=alpha)
    factor = max(1, max(image.size) // 1024)
    # A letter's soft edge is nearly transparent too, but it lies beside what is not.
    hidden = np.asarray(alpha.reduce(factor).filter(ImageFilter.MaxFilter(3))) < HIDING // factor
    beneath = np.asarray(grey.reduce(factor))[hidden]
    return [*shown, image.convert("RGB")] if beneath.size and np.ptp(beneath) > 8 else shown
