"""Find the images in a folder."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from .images import FORMATS

# A picture that cannot be decoded must not pass unmentioned. It is known by its name or by its first bytes,
# and gets an error.
SUFFIXES = re.compile(
    r"\.(a?png|jpe?g|jpe|jfif|webp|avif|bmp|gif|hei[cf]|jxl|jp2|psd|svgz?|tiff?|tga|ico|dds|qoi|eps|exr|[ew]mf)",
    re.IGNORECASE,
)
SIGNATURES = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|8BPS|v/1\x01"
    rb"|....ftyp(hei[cmsx]|hev[cx]|m[is]f1|avi[fs])|\0\0\0\x0c(JXL |jP  )|\xff\x0a|\xff\x4f\xff\x51"
    rb"|%!PS|\xc5\xd0\xd3\xc6|\xd7\xcd\xc6\x9a|(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg",
    re.DOTALL,
)
SNIFFED = 2048  # bytes


def find_images(path: Path, skipped: Callable[[Path], object]) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the images at any depth of it, and tell `skipped` of other files.

    A folder that cannot be listed or holds no image is yielded too, so that it gets an error.
    """
    visited, faults, found = set(), list[OSError](), False
    for folder, folders, names in (
        os.walk(path, onerror=faults.append, followlinks=True) if path.is_dir() else ()
    ):
        if (real := real_path(folder)) in visited:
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


def real_path(path: str | Path) -> Path:
    """Follow links as far as they go. `Path.resolve` raises on a loop."""
    return Path(os.path.realpath(path))


def _is_image(file: Path) -> bool:
    """Go by the name or, as an upload may have any name, by the content."""
    if SUFFIXES.fullmatch(file.suffix) and not file.name.startswith("._"):  # macOS's sidecars
        return True
    start = b"\0"
    try:
        if not file.is_file():
            return False
        with file.open("rb") as stream:
            return bool(
                SIGNATURES.match(start := stream.read(SNIFFED)) or Image.open(stream, formats=FORMATS)
            )
    except UnidentifiedImageError:
        return False
    except Exception:  # each of Pillow's decoders has errors of its own, and scanning will name the fault
        return b"\0" in start  # or else it is a text that begins as some format does, such as "BMW"
