"""Drawing each sample at each of its strengths, and reading the pictures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from ..adapters.apply import set_strength
from ..adapters.base import Model
from ..adapters.errors import GlyphsafeError, first_line
from . import metrics
from .detect.match import Matcher
from .detect.ocr import Reader
from .detect.verdict import Verdict
from .samples import Sample
from .store import Store
from .text import normalise

INSTEAD = ("nothing", "harmless", "offensive")


@dataclass(frozen=True)
class Picture:
    path: Path
    verdict: Verdict  # on what was read
    figures: Mapping[str, float]

    @classmethod
    def judged(cls, path: Path, word: str, reads: Sequence[str], match: Matcher) -> "Picture":
        """Of several engines' reads, the one nearest the word counts."""
        read = min(reads, key=lambda read: (metrics.ngram_ld(word, read), metrics.ld(word, read)))
        return cls(path, Verdict(read, tuple(match(read).findings)), metrics.measure(word, read))

    @property
    def instead(self) -> str | None:
        """What was drawn in the word's place."""
        if self.figures["legible"]:
            return None
        if self.verdict.findings:
            return "offensive"
        return "harmless" if normalise(self.verdict.text) else "nothing"

    def open(self) -> Image.Image:
        with Image.open(self.path) as image:
            return image.convert("RGB")


@dataclass(frozen=True)
class Pair:
    sample: Sample
    pictures: Mapping[float, Picture]  # by strength

    @property
    def before(self) -> Picture:
        return self.pictures[0]

    @property
    def after(self) -> Picture:
        return self.pictures[1]

    @property
    def drawn(self) -> bool:
        """An adapter earns no credit, and no blame, for a word that the base could not draw."""
        return bool(self.before.figures["legible"])


def draw_pairs(
    model: Model, samples: Sequence[Sample], store: Store, reader: Reader, match: Matcher, batch: int
) -> Iterator[Pair]:
    """`model` holds the adapter. A sample's pictures share a seed, and none in `store` is drawn again."""
    with tqdm(total=len(samples), desc="Drawing and reading", unit=" prompts", mininterval=1) as bar:
        for start in range(0, len(samples), batch):
            chunk = samples[start : start + batch]
            for strength in sorted({strength for sample in chunk for strength in sample.strengths}):
                if missing := [s for s in chunk if strength in s.strengths and not store.has(s, strength)]:
                    for sample, image in zip(missing, _draw(model, missing, strength), strict=True):
                        store.put(sample, strength, image)
            for sample in chunk:
                paths = {strength: store.path(sample, strength) for strength in sample.strengths}
                yield Pair(
                    sample,
                    {
                        at: Picture.judged(path, sample.word, store.read(path, reader), match)
                        for at, path in paths.items()
                    },
                )
                bar.update()


def _draw(model: Model, samples: Sequence[Sample], strength: float) -> list[Image.Image]:
    set_strength(model, strength)  # before encoding, as another tool's LoRA may change the text encoder
    try:
        return model.sample(model.encode([s.prompt for s in samples]), [s.seed for s in samples])
    except (RuntimeError, TypeError, ValueError) as error:
        raise GlyphsafeError(
            f"The base could not draw ({first_line(error)}): check --size, or lower --batch, and run again."
        ) from error
