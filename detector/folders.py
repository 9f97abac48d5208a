"""Give a verdict for each image in some files and folders, and write redacted copies."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from ..core.errors import GlyphsafeError
from .detector import Detector
from .image.files import find_images, real_path
from .image.redact import WRITTEN, format_of
from .streams import Result
from .verdict import Verdict

STRAY = "It is in the --redact folder but is no copy, so none was made: move it, or redact elsewhere."
NAME = re.compile(r"[^/\\]+")

Mask = Callable[[str], str]


def scan_paths(
    detector: Detector,
    paths: Sequence[Path],
    redact: Path | None,
    skipped: Callable[[Path], object],
    masked: bool = True,
) -> Iterator[Result]:
    """Yield a verdict for each image, and write redacted copies if `redact` names a folder.

    `skipped` is told of each file that is passed over: one that is no image, or an earlier run's copy.
    With `masked`, so are the offensive words in an image's path. A copy's path is always the real one.
    """
    mask = lru_cache(1024)(partial(_masked_name, detector))
    images = (image for path in paths for image in find_images(path, skipped))
    results: Iterator[Result] = (
        _redact(detector, paths, images, redact, skipped, mask)
        if redact
        else (({"path": str(image)}, detector.scan(image)) for image in images)
    )
    for source, verdict in results:
        if masked:
            # Each name is masked by itself, so that no word is joined from two.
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
    """The copies keep their places under the folder that holds all of `paths`, so no two share a name."""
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
        # Windows allows no star. The digest keeps apart two names that are masked alike.
        stem, suffix = os.path.splitext(shown.replace("*", "_"))  # noqa: PTH122 - it may be all suffix
        return f"{stem}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}{suffix}"

    copy = Path(*map(harmless, path.parts))
    return copy if format_of(copy) in (None, *WRITTEN) else copy.with_name(f"{copy.name}.png")


def _masked_name(detector: Detector, name: str) -> str:
    stem = name.removesuffix(suffix := Path(name).suffix if format_of(Path(name)) else "")
    verdict = detector.check(stem.replace("_", " "))
    return Verdict(stem, verdict.findings, verdict.error).masked_text() + suffix


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))  # links are not followed, as they may lead out of the root
