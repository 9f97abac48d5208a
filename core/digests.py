"""Digests name cached files, and show whether a run's inputs have changed."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

VERSION = 1  # increase it when the same inputs would give a different image or OCR result


def digest_of(*parts: object) -> str:
    """Return a short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps([VERSION, *parts], sort_keys=True).encode()).hexdigest()[:24]


def digest_files(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' bytes, taken one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return f"sha256:{digest.hexdigest()}"
