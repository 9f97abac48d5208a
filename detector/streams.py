"""Give verdicts for many lines or files one at a time, so that memory does not grow with their number."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import tee
from pathlib import Path
from typing import IO, Any

from ..core.errors import GlyphsafeError
from .detector import MAX_CHARACTERS, Detector
from .image.files import find_images
from .policy import Policy
from .prompts.rows import decoded
from .text.match import matcher
from .verdict import Verdict

NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
UTF16_MARKS = "\udcff\udcfe", "\udcfe\udcff"  # its byte-order marks, as UTF-8 fails to read them
UNREAD = Verdict(error="This is not UTF-8 text: save it as UTF-8.")
Result = tuple[dict[str, Any], Verdict]  # where it came from, and its verdict


def check_lines(detector: Detector, stream: IO[bytes]) -> Iterator[Result]:
    """Yield a verdict for every line, even an empty one. A pipe's lines are answered as they come."""
    lines, copies = tee(_lines(stream))
    verdicts = detector.check_all(copies) if stream.seekable() else map(detector.check, copies)
    for number, (line, verdict) in enumerate(zip(lines, verdicts, strict=True), 1):
        yield {"line": number}, UNREAD if NOT_UTF8.search(line) else verdict


def check_prompts(detector: Detector, stream: IO[bytes], jsonl: bool) -> Iterator[Result]:
    """Yield a verdict for every line as an image prompt, after decoding it if it is JSON."""
    for number, line in enumerate(_lines(stream), 1):
        try:
            # A line over the limit was cut short, so it goes on as it is, to be refused.
            prompt = decoded(line, jsonl) if len(line) <= MAX_CHARACTERS else line
            verdict = detector.check_prompt(prompt)
        except GlyphsafeError as error:
            verdict = Verdict(error=str(error))
        yield {"line": number}, UNREAD if NOT_UTF8.search(line) else verdict


def _lines(stream: IO[bytes]) -> Iterator[str]:
    """Yield the stream's lines. One that is over the limit is cut just past it, to save memory.

    UTF-16 gives only its first line, since every other would get the same error.
    """
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    first = True
    while rest := (line := text.readline(MAX_CHARACTERS + 1)):
        while rest and not rest.endswith("\n"):
            rest = text.readline(MAX_CHARACTERS)
        yield line.removesuffix("\n")
        if first and line.startswith(UTF16_MARKS):
            return
        first = False


def scan_paths(
    detector: Detector, paths: Sequence[Path], redact: Path | None, skipped: Callable[[Path], object]
) -> Iterator[Result]:
    """Yield a verdict for each image, and write redacted copies if `redact` names a folder.

    The copies keep their places under the folder that holds all of `paths`, so no two share a name.
    `skipped` is told of each file that is passed over: one that is no image, or an earlier run's copy.
    """
    root = Path(os.path.commonpath([_absolute(path if path.is_dir() else path.parent) for path in paths]))
    if redact and redact.resolve() in {root.resolve(), *(path.resolve() for path in paths)}:
        raise GlyphsafeError(f"{redact} holds the originals: give --redact another folder.")
    for image in (image for path in paths for image in find_images(path, skipped)):
        if not redact:
            yield {"path": str(image)}, detector.scan(image)
            continue
        if image.resolve().is_relative_to(redact.resolve()) and image not in paths:
            if (root / image.resolve().relative_to(redact.resolve())).is_file():
                skipped(image)
                continue
            stray = (
                "It is in the --redact folder but is no copy, so none was made: move it, or redact elsewhere."
            )
            yield {"path": str(image), "copy": None}, replace(detector.scan(image), error=stray)
            continue
        copy = redact / _absolute(image).relative_to(root)
        verdict = detector.redact(image, copy)
        yield {"path": str(image), "copy": None if verdict.error else str(copy)}, verdict


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))  # links are not followed, as they may lead out of the root


def with_masked_paths(results: Iterable[Result], policy: Policy) -> Iterator[Result]:
    """Mask the listed words in the names of files and folders, also where an error quotes them."""
    match = matcher(policy)

    def masked(path: str) -> str:
        # Each name is matched by itself, so that no word is joined from two.
        return re.sub(
            r"[^/\\]+", lambda name: Verdict(name[0], tuple(match(name[0]).findings)).masked_text(), path
        )

    for source, verdict in results:
        yield (
            {key: path and masked(path) for key, path in source.items()},
            replace(verdict, error=verdict.error and masked(verdict.error)),
        )
