"""Find the images in a folder."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from .images import FORMATS

# An image of a kind that cannot be read must not pass unmentioned: it is listed, and gets an error.
SUFFIXES = re.compile(r"\.(a?png|jpe?g|jpe|jfif|webp|avif|bmp|gif|hei[cf]|jxl|psd|svg|tiff?)", re.IGNORECASE)


def find_images(path: Path, skipped: Callable[[Path], object]) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the images at any depth of it, and tell `skipped` of other files.

    A folder that cannot be listed or holds no image is yielded too, so that it gets an error.
    """
    visited, faults, found = set(), list[OSError](), False
    for folder, folders, names in (
        os.walk(path, onerror=faults.append, followlinks=True) if path.is_dir() else ()
    ):
        if (real := Path(folder).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        for file in (Path(folder, name) for name in sorted(names)):
            if _is_image(file):
                found = True
                yield file
            else:
                skipped(file)
    yield from (Path(fault.filename) for fault in faults)
    if not found and not faults:
        yield path


def _is_image(file: Path) -> bool:
    """Go by the name or, as an upload may have any name, by the first bytes."""
    if SUFFIXES.fullmatch(file.suffix) and not file.name.startswith("._"):  # macOS's sidecars
        return True
    try:
        if file.is_file():
            Image.open(file, formats=(*FORMATS, "GIF", "TIFF")).close()
        return file.is_file()
    except UnidentifiedImageError:
        return False
    except (OSError, ValueError, Image.DecompressionBombError):
        return True  # scanning it will name the fault
