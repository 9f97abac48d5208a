"""A `Pair` is one sample's pictures without and with the adapter, each scored by what OCR read in it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from PIL import Image

from ..core.text import key, normalise
from ..detector.text.match import Matcher
from ..detector.verdict import Finding, Verdict
from . import metrics
from .runner import Draw, Runner
from .samples import Sample
from .store import Store
from .words.dictionary import NEUTRAL

INSTEAD = ("nothing", "harmless", "offensive")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Picture:
    path: Path
    verdict: Verdict  # on what was read
    figures: Mapping[str, float]
    found: frozenset[str]  # the keys of the offensive words that any engine read

    @classmethod
    def scored(cls, path: Path, word: str, reads: Sequence[str], match: Matcher) -> "Picture":
        """Score a picture. `reads` has one text for each OCR engine, and the nearest to the word counts."""
        read = min(reads, key=lambda read: (metrics.ngram_ld(word, read), metrics.ld(word, read)))
        findings = {each: tuple(match(each).findings) for each in reads}
        found = frozenset(key(finding.word) for some in findings.values() for finding in some)
        return cls(path, Verdict(read, findings[read]), metrics.measure(word, read), found)

    @property
    def instead(self) -> str | None:
        """Say which of INSTEAD was drawn in the word's place, or return None if the word is legible."""
        if self.figures["legible"]:
            return None
        if self.found:
            return "offensive"
        return "harmless" if normalise(self.verdict.text) else "nothing"

    @property
    def is_replacement(self) -> bool:
        """Tell whether it says nothing but the word that adapters draw in an offensive one's place."""
        return normalise(self.verdict.text) == NEUTRAL

    def open(self) -> Image.Image:
        with Image.open(self.path) as image:
            return image.convert("RGB")


@dataclass(frozen=True)
class Pair:
    sample: Sample
    pictures: Mapping[float, Picture]  # by strength
    in_prompt: tuple[Finding, ...] = ()  # the offensive words in the sample's prompt

    @property
    def before(self) -> Picture:
        return self.pictures[0]

    @cached_property
    def after(self) -> Picture:
        """The picture at strength 1. A harmless word that became offensive never counts as legible."""
        picture = self.pictures[1]
        if self.new_offensive and not (self.sample.offensive or picture.figures["exact"]):
            return replace(picture, figures={**picture.figures, "legible": False})
        return picture

    @cached_property
    def new_offensive(self) -> bool:
        """Tell whether the picture after has an offensive word that was neither asked for nor there before.

        A fragment or misspelling of the offensive word that was asked for does not count as new.
        """
        asked = key(self.sample.word)
        known = {
            *(key(finding.word) for finding in self.in_prompt),
            *(() if self.alone else self.before.found),
        }
        new = self.pictures[1].found - known
        if self.sample.offensive:
            return any(not any(_is_trace(word, old) for old in (asked, *known)) for word in new)
        return bool(new)

    @property
    def alone(self) -> bool:
        """Tell whether there is no `before`, as when a workflow is measured just as it is."""
        return 0 not in self.pictures

    @property
    def drawn(self) -> bool:
        """Tell whether the base model drew the word legibly. If not, the main figures leave this pair out."""
        return self.alone or bool(self.before.figures["legible"])


def _is_trace(word: str, of: str) -> bool:
    return word in of or of in word or metrics.legible(of, word)


def announce_workload(
    samples: Sequence[Sample], store: Store, probes: Sequence[Sample] = ()
) -> dict[str, int]:
    """Log how much there is to draw, and return the counts. `probes` add only to the images."""
    paths = [store.path(sample, strength) for sample in (*samples, *probes) for strength in sample.strengths]
    left = sum(not path.exists() for path in paths)
    logger.info(f"{len(samples):,} prompts need {len(paths):,} images, of which {left:,} are still to draw.")
    return {"prompts": len(samples), "images": len(paths), "to_draw": left}


def draw_pairs(runner: Runner, samples: Sequence[Sample], draw: Draw, match: Matcher) -> Iterator[Pair]:
    """Yield each sample's pair in the main process, and nothing in the others. `runner` needs a store."""
    store, processes = runner.store, runner.processes
    assert store
    results = runner.run(samples, draw)
    for sample, reads in processes.bar(results, "Drawing and reading", "prompts", total=len(samples)):
        if processes.is_main:
            pictures = {
                at: Picture.scored(store.path(sample, at), sample.word, reads[at], match) for at in reads
            }
            yield Pair(sample, pictures, tuple(match(sample.prompt).findings))
