"""Writing files and folders so that a reader sees all of one or none of it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to make a file or folder at; on success it becomes `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        draft = Path(scratch, path.name)
        yield draft
        draft.replace(path)


def write_bytes(path: Path, contents: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(contents)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, f"{json.dumps(value, indent=2, allow_nan=False)}\n".encode())
