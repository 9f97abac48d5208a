"""Find image files, and open them as a viewer would show them."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ...core.errors import GlyphsafeError, first_line

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_BYTES = 200_000_000
MAX_PIXELS = 64_000_000
# In a folder, an image of another kind must not pass unmentioned: it is listed, and gets an error.
SUFFIXES = re.compile(r"\.(a?png|jpe?g|jpe|jfif|webp|avif|bmp|gif|hei[cf]|jxl|psd|svg|tiff?)", re.IGNORECASE)


def find_images(path: Path, skip: Path | None = None) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the images at any depth of it that are not in `skip`.

    A folder that cannot be listed or holds no image is yielded too, so that it gets an error.
    """
    visited, faults, found = set(), list[OSError](), False
    for folder, folders, names in (
        os.walk(path, onerror=faults.append, followlinks=True) if path.is_dir() else ()
    ):
        if (real := Path(folder).resolve()) in visited or (skip and real == skip.resolve()):
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        for name in sorted(names):
            if SUFFIXES.fullmatch(Path(name).suffix) and not name.startswith("._"):  # macOS's sidecars
                found = True
                yield Path(folder, name)
    yield from (Path(fault.filename) for fault in faults)
    if not found and not faults:
        yield path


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
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=FORMATS) as image,
        ):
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
    see_through = upright.has_transparency_data and upright.convert("RGBA").getchannel("A").getextrema() != (
        255,
        255,
    )
    upright = upright.convert("RGBA" if see_through else "RGB")
    upright.format = image.format
    return upright


def kind_of(copy: Path, original: Image.Image) -> str:
    """Return the format that a copy's name asks for or, failing that, the original's."""
    kinds = (
        Image.registered_extensions().get(copy.suffix.lower()),
        {"MPO": "JPEG"}.get(str(original.format), original.format),
    )
    return next((kind for kind in kinds if kind in FORMATS), "PNG")


def views(image: Image.Image) -> Iterator[Image.Image]:
    """Yield each way that an image may be shown: on a light page, on a dark one, and without its alpha."""
    if image.mode == "RGBA":
        for page in ("white", "black"):
            yield Image.alpha_composite(Image.new("RGBA", image.size, page), image).convert("RGB")
    yield image.convert("RGB")
