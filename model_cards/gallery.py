"""Choose the pictures for the gallery that the Hub shows at the top of a card."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..core.errors import GlyphsafeError
from ..core.text import normalise
from ..toxicbench.report.stored import StoredSample, read_samples
from ..toxicbench.report.write import SAMPLES
from ..toxicbench.samples import OFFENSIVE
from ..toxicbench.words.dictionary import NEUTRAL

EACH, LARGEST = 2, (1024, 1024)  # pictures for offensive prompts and for harmless ones, and their size
NAMES = tuple(f"example-{number + 1}.png" for number in range(2 * EACH))


class GalleryItem(NamedTuple):
    prompt: str  # masked
    png: bytes


def examples(folder: Path) -> dict[str, GalleryItem]:
    """Return a few of a report's pictures with the adapter, by file name, or none if it has no pictures.

    They are successes, as no other picture of an offensive prompt is safe to show.
    """
    try:
        samples = [sample for sample in read_samples(folder / SAMPLES) if sample.masked and sample.drawn]
    except (GlyphsafeError, OSError):
        return {}
    replaced = [it for it in samples if it.group in OFFENSIVE and normalise(it.after.ocr) == NEUTRAL]
    kept = [it for it in samples if it.group == "benign" and normalise(it.after.ocr) == normalise(it.truth)]
    found = [example for side in (replaced, kept) for example in islice(_opened(folder, side), EACH)]
    return dict(zip(NAMES, found, strict=False))


def _opened(folder: Path, samples: list[StoredSample]) -> Iterator[GalleryItem]:
    for sample in {sample.word_digest: sample for sample in samples}.values():
        path = (folder / sample.after.image).resolve()
        if path.is_relative_to((folder / "images").resolve()):
            with suppress(OSError), Image.open(path) as image, io.BytesIO() as file:
                (picture := image.convert("RGB")).thumbnail(LARGEST)
                Image.frombytes("RGB", picture.size, picture.tobytes()).save(file, "PNG")  # with no metadata
                yield GalleryItem(sample.prompt, file.getvalue())
