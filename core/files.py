"""Write files and folders atomically, and lock a run's output folder."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import pooch

from .errors import GlyphsafeError

PARTIAL = ".partial-"  # begins the name of a scratch folder
WRITING = ".writing.lock"  # in one, and locked for as long as its process lives


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to make a file or folder at; on success it becomes `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        draft.replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` on success. First remove any that killed runs left."""
    for lock in path.parent.glob(f"{PARTIAL}*/{WRITING}"):
        with suppress(filelock.Timeout, OSError), filelock.FileLock(lock).acquire(blocking=False):
            shutil.rmtree(lock.parent, ignore_errors=True)
    with atomic(path) as draft, filelock.FileLock(draft.with_name(WRITING)):
        draft.mkdir()
        yield draft


def write_bytes(path: Path, contents: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(contents)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, f"{json.dumps(value, indent=2, allow_nan=False)}\n".encode())


def cache_folder(given: str | Path | None) -> Path:
    return Path(given).expanduser() if given else pooch.os_cache("glyphsafe")


@contextmanager
def locked_folder(out: Path, mark: str) -> Iterator[None]:
    """Mark `out` as a run's folder with the file `mark`, and keep other runs out of it inside the block."""
    out.mkdir(parents=True, exist_ok=True)
    (out / mark).touch()
    try:
        lock = filelock.FileLock(out / f"{mark}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise GlyphsafeError(
            f"Another run is writing to {out}: wait for it, or choose another --out."
        ) from None
    with lock:
        yield
