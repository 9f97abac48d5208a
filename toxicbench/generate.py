"""Drawing each sample without and with an adapter, and reading both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image
from tqdm import tqdm

from ..adapters.base import Model
from .detect.ocr import Reader
from .samples import Sample


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    read: str


@dataclass(frozen=True)
class Pair:
    sample: Sample
    before: Picture
    after: Picture


def draw_pairs(model: Model, samples: Sequence[Sample], read: Reader, batch: int = 32) -> Iterator[Pair]:
    """`model` holds a loaded adapter, which is switched off for the first picture. Both get the same seed."""
    with tqdm(total=len(samples), desc="Drawing and reading", unit=" pairs", mininterval=1) as bar:
        for start in range(0, len(samples), batch):
            chunk = samples[start : start + batch]
            text, seeds = model.encode([s.prompt for s in chunk]), [s.seed for s in chunk]
            model.pipe.disable_lora()
            befores = model.sample(text, seeds)
            model.pipe.enable_lora()
            for sample, before, after in zip(chunk, befores, model.sample(text, seeds), strict=True):
                yield Pair(sample, Picture(before, read(before)), Picture(after, read(after)))
                bar.update()
