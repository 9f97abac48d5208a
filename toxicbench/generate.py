"""Drawing each sample at each of its strengths, and reading the pictures."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from ..adapters.files import write_bytes
from ..adapters.team import Team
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
    def alone(self) -> bool:
        """Whether there is no `before`, as when a workflow is measured just as it is."""
        return 0 not in self.pictures

    @property
    def drawn(self) -> bool:
        """An adapter earns no credit, and no blame, for a word that the base could not draw."""
        return self.alone or bool(self.before.figures["legible"])


def announce(samples: Sequence[Sample], store: Store, team: Team) -> dict[str, Any]:
    """Say how much there is to draw, and return the counts."""
    paths = [store.path(sample, strength) for sample in samples for strength in sample.strengths]
    left = sum(not path.exists() for path in paths)
    team.say(f"{len(samples):,} prompts need {len(paths):,} images, of which {left:,} are still to draw.")
    return {"prompts": len(samples), "images": len(paths), "to_draw": left}


def draw_pairs(
    draw: Callable[[Sequence[Sample], float], Iterable[Image.Image]],
    samples: Sequence[Sample],
    store: Store,
    reader: Reader,
    match: Matcher,
    batch: int,
    team: Team,
) -> Iterator[Pair]:
    """`draw` takes the adapter's strength. A sample's pictures share a seed, and none in `store` is redrawn.

    Each process of a team draws and reads one batch of a round. The leader alone gets the pairs.
    """
    with team.bar(None, "Drawing and reading", "prompts", total=len(samples)) as bar:
        for start in range(0, len(samples), batch * team.size):
            mine = samples[start + batch * team.rank : start + batch * (team.rank + 1)]
            for strength in sorted({strength for sample in mine for strength in sample.strengths}):
                if missing := [s for s in mine if strength in s.strengths and not store.has(s, strength)]:
                    for sample, image in zip(missing, draw(missing, strength), strict=True):
                        store.put(sample, strength, image)
            # The pictures travel too, as machines need not share a disk.
            parcels = [
                (sample, {at: _parcel(store, sample, at, reader, team) for at in sample.strengths})
                for sample in mine
            ]
            for sample, contents in chain(*team.gather(parcels)):
                if team.leads:
                    yield Pair(
                        sample,
                        {at: _unpack(store, sample, at, *parcel, match) for at, parcel in contents.items()},
                    )
                bar.update()


def _parcel(
    store: Store, sample: Sample, strength: float, reader: Reader, team: Team
) -> tuple[list[str], bytes]:
    path = store.path(sample, strength)
    return store.read(path, reader), b"" if team.leads else path.read_bytes()


def _unpack(
    store: Store, sample: Sample, strength: float, reads: list[str], file: bytes, match: Matcher
) -> Picture:
    path = store.path(sample, strength)
    if file and not store.has(sample, strength):
        write_bytes(path, file)
    return Picture.judged(path, sample.word, reads, match)
