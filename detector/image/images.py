"""Open an image as a viewer would show it."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps, UnidentifiedImageError

from ...core.errors import GlyphsafeError, first_line

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_BYTES = 200_000_000
MAX_PIXELS = 64_000_000
# Levels of 255: ink that is lost on a black page or on a white one, and alpha that hides.
DARK, LIGHT, HIDING = 70, 185, 64


def open_image(source: str | Path | Image.Image) -> Image.Image:
    """Return the upright picture as RGB or, if any of it is transparent, as RGBA. It keeps its `format`."""
    try:
        if isinstance(source, Image.Image):
            return _upright(source)
        path = Path(source)
        if not path.is_file():
            raise GlyphsafeError(
                "This folder has no image that can be listed." if path.is_dir() else "No such file."
            )
        if path.stat().st_size > MAX_BYTES:
            raise GlyphsafeError(f"The file is over the limit of {MAX_BYTES:,} bytes.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path, formats=FORMATS) as image:
                return _upright(image)
    except UnidentifiedImageError:
        raise GlyphsafeError("This is not a PNG, JPEG or WebP image.") from None
    except Image.DecompressionBombError:
        raise GlyphsafeError(f"The image is over the limit of {MAX_PIXELS:,} pixels.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise GlyphsafeError(f"The image could not be opened: {first_line(error)}") from None


def _upright(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG, with its preview
        raise GlyphsafeError("The image is animated: save its frames as files, and scan those.")
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I") or upright.mode == "F":  # Pillow would clip 16 bits to white
        levels = np.asarray(upright, np.float32)
        upright = Image.fromarray((levels * (255 / max(float(levels.max()), 1e-6))).clip(0).astype(np.uint8))
    mode = "RGBA" if upright.has_transparency_data else "RGB"
    upright = upright if upright.mode == mode else upright.convert(mode)  # which would copy a large image
    if mode == "RGBA" and upright.getchannel("A").getextrema() == (255, 255):
        upright = upright.convert("RGB")
    upright.format = image.format
    return upright


def kind_of(copy: Path, original: Image.Image) -> str:
    """Return the format that a copy's name asks for or, failing that, the original's."""
    kinds = (
        Image.registered_extensions().get(copy.suffix.lower()),
        {"MPO": "JPEG"}.get(str(original.format), original.format),
    )
    return next((kind for kind in kinds if kind in FORMATS), "PNG")


def views(image: Image.Image) -> list[Image.Image]:
    """Return an RGB or RGBA image as it may be shown: on a light page, on a dark one, and without its alpha.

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
