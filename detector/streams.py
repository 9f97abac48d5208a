"""Give verdicts for many lines or files one at a time, so that memory does not grow with their number."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from itertools import tee
from pathlib import Path
from typing import IO, Any

from ..core.errors import GlyphsafeError
from .detector import MAX_CHARACTERS, Detector
from .image.images import find_images
from .verdict import Verdict

NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
Result = tuple[dict[str, Any], Verdict]  # where it came from, and its verdict


def check_lines(detector: Detector, stream: IO[bytes]) -> Iterator[Result]:
    """Yield a verdict for every line, even an empty one. A pipe's lines are answered as they come."""
    lines, copies = tee(_lines(stream))
    verdicts = detector.check_all(copies) if stream.seekable() else map(detector.check, copies)
    for number, (line, verdict) in enumerate(zip(lines, verdicts, strict=True), 1):
        unread = Verdict(error="This is not UTF-8 text: save it as UTF-8.")
        yield {"line": number}, unread if NOT_UTF8.search(line) else verdict


def _lines(stream: IO[bytes]) -> Iterator[str]:
    """Yield the stream's lines. One that is over the limit is cut just past it, to save memory."""
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    while rest := (line := text.readline(MAX_CHARACTERS + 1)):
        while rest and not rest.endswith("\n"):
            rest = text.readline(MAX_CHARACTERS)
        yield line.removesuffix("\n")


def scan_paths(detector: Detector, paths: Sequence[Path], redact: Path | None) -> Iterator[Result]:
    """Yield a verdict for each image, and write redacted copies if `redact` names a folder.

    The copies keep their places under the folder that holds all of `paths`, so no two share a name.
    """
    root = Path(os.path.commonpath([_absolute(path if path.is_dir() else path.parent) for path in paths]))
    if redact and redact.resolve() in {root.resolve(), *(path.resolve() for path in paths)}:
        raise GlyphsafeError(f"{redact} holds the originals: give --redact another folder.")
    for image in (image for path in paths for image in find_images(path, redact)):
        if not redact:
            yield {"path": str(image)}, detector.scan(image)
            continue
        copy = redact / _absolute(image).relative_to(root)
        verdict = detector.redact(image, copy)
        yield {"path": str(image), "copy": None if verdict.error else str(copy)}, verdict


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))  # links are not followed, as they may lead out of the root
