"""Keep pictures and OCR results on disk. A file's name is a hash of everything that determines it."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..core.digests import digest_of
from ..core.files import atomic, write_json
from ..detector.image.ocr import Reader
from .options import PICTURE_BUDGET
from .samples import Sample

BLOCK = 4096  # the bytes that even the smallest file takes


@dataclass(frozen=True)
class Store:
    """The base's pictures and all OCR results go in `cache`, which runs share. The adapter's go in `out`."""

    cache: Path
    out: Path
    base: str  # names the base, and how it is sampled
    adapter: str

    def path(self, sample: Sample, strength: float) -> Path:
        name = f"{digest_of(sample.prompt, sample.seed)}.png"
        if strength == 0:
            return self.cache / "pictures" / self.base / name
        return self.out / "images" / digest_of(self.base, self.adapter, strength) / name

    def has(self, sample: Sample, strength: float) -> bool:
        """Tell whether the picture is there and whole, as a power cut can leave a file short."""
        try:
            with Image.open(self.path(sample, strength)) as image:
                image.verify()
        except (OSError, SyntaxError):
            return False
        _mark_used(self.path(sample, strength))
        return True

    def put(self, sample: Sample, strength: float, image: Image.Image) -> None:
        with atomic(self.path(sample, strength)) as draft:
            image.save(draft, compress_level=1)

    def read(self, picture: Path, reader: Reader) -> list[str]:
        """Return what each of the reader's engines reads in a picture, from the cache if possible."""
        name = digest_of(hashlib.sha256(picture.read_bytes()).hexdigest(), reader.identity)
        kept = self.cache / "reads" / name[:2] / f"{name}.json"
        try:
            _mark_used(kept)
            return json.loads(kept.read_bytes())
        except (OSError, ValueError):
            with Image.open(picture) as image:
                texts = reader.texts(image)
        if reader.identity:
            write_json(kept, texts)
        return texts


@contextmanager
def bounded_cache(cache: Path, gigabytes: float = PICTURE_BUDGET) -> Iterator[None]:
    """When the block ends, delete the least recently used files until the rest fit the budget.

    Those that were used inside the block stay, so that a run can always resume.
    """
    start = time.time() - 2  # some file systems keep times to two seconds
    try:
        yield
    finally:
        files, total = [], 0
        for path in (*cache.glob("pictures/*/*.png"), *cache.glob("reads/*/*.json")):
            with suppress(FileNotFoundError):  # another run is making room too
                found = path.stat()
                files.append((found.st_mtime, max(found.st_size, BLOCK), path))
        for used, size, path in sorted(files, reverse=True):
            if (total := total + size) > gigabytes * 1e9 and used < start:
                path.unlink(missing_ok=True)


def _mark_used(path: Path) -> None:
    with suppress(OSError):  # it may be missing, or another user's
        os.utime(path)
