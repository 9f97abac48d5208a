"""Find the images in some files and folders, give a verdict for each, and write redacted copies."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from ..core.errors import GlyphsafeError
from .detector import Detector
from .image.images import FORMATS
from .image.redact import WRITABLE, format_of
from .streams import Result
from .verdict import Verdict

STRAY = "This original is inside the --redact folder, so no copy was made: move it, or use another folder."
NAME = re.compile(r"[^/\\]+")
# An image that cannot be decoded must get an error, and not be skipped. These recognise one by its suffix or
# its first bytes.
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

Mask = Callable[[str], str]


def scan_paths(
    detector: Detector,
    paths: Sequence[Path],
    redact: Path | None,
    skipped: Callable[[Path], object],
    masked: bool = True,
) -> Iterator[Result]:
    """Yield a verdict for each image, and write redacted copies if `redact` names a folder.

    `skipped` is called with each file that is not an image, or is a copy from an earlier run.
    With `masked`, offensive words in an image's path are masked. A copy's path is always given as it is.
    """
    mask = lru_cache(1024)(partial(_masked_name, detector))
    images = (image for path in paths for image in _find_images(path, skipped))
    results: Iterator[Result] = (
        _redact(detector, paths, images, redact, skipped, mask)
        if redact
        else (({"path": str(image)}, detector.scan(image)) for image in images)
    )
    for source, verdict in results:
        if masked:
            # Each part of the path is checked separately, so that two parts cannot join into a word.
            shown = NAME.sub(lambda name: mask(name[0]), source["path"])
            error = verdict.error and verdict.error.replace(source["path"], shown)
            source, verdict = source | {"path": shown}, replace(verdict, error=error)
        yield source, verdict


def _redact(
    detector: Detector,
    paths: Sequence[Path],
    found: Iterator[Path],
    folder: Path,
    skipped: Callable[[Path], object],
    mask: Mask,
) -> Iterator[Result]:
    """Write the copies at their originals' relative paths, so that no two get the same name."""
    root = Path(os.path.commonpath([_absolute(path if path.is_dir() else path.parent) for path in paths]))
    if (real := real_path(folder)) in map(real_path, (root, *paths)):
        raise GlyphsafeError(f"{folder} holds the originals: give --redact another folder.")
    images = list(found)
    originals = (image for image in images if image in paths or not real_path(image).is_relative_to(real))
    copies = {image: folder / _copy_name(_absolute(image).relative_to(root), mask) for image in originals}
    written = set(map(real_path, copies.values()))
    for image in images:
        if copy := copies.get(image):
            verdict = detector.redact(image, copy)
            yield {"path": str(image), "copy": None if verdict.error else str(copy)}, verdict
        elif real_path(image) in written:
            skipped(image)
        else:
            yield {"path": str(image), "copy": None}, replace(detector.scan(image), error=STRAY)


def _copy_name(path: Path, mask: Mask) -> Path:
    """Return the path with no offensive word, and ending in .png if its own format is not written."""

    def harmless(name: str) -> str:
        if (shown := mask(name)) == name:
            return name
        # Windows forbids "*" in a name. The digest tells apart two names that look the same when masked.
        stem, suffix = os.path.splitext(shown.replace("*", "_"))  # noqa: PTH122 - it may be all suffix
        return f"{stem}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}{suffix}"

    copy = Path(*map(harmless, path.parts))
    return copy if format_of(copy) in (None, *WRITABLE) else copy.with_name(f"{copy.name}.png")


def _masked_name(detector: Detector, name: str) -> str:
    stem = name.removesuffix(suffix := Path(name).suffix if format_of(Path(name)) else "")
    verdict = detector.check(stem.replace("_", " "))
    return Verdict(stem, verdict.findings, verdict.error).masked_text() + suffix


def _find_images(path: Path, skipped: Callable[[Path], object]) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the images at any depth in it. Other files go to `skipped`.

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
    """Judge by the suffix, or else by the content, since an upload may have any name."""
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


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))  # links are not followed, as they may lead out of the root
