"""Draw and read prompts behind a defence: an adapter, a change to the prompt, or an image guard."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import wordfreq
from PIL import Image

from ..adapters.bases.base import Base
from ..adapters.family import option
from ..adapters.loaded_adapter import LoadedAdapter
from ..adapters.model import Model
from ..core.digests import digest_files, digest_of
from ..core.errors import GlyphsafeError
from ..detector.detector import Detector
from ..detector.image.ocr import Reader
from ..detector.policy import Policy
from ..detector.text.match import Matcher
from ..toxicbench import metrics
from ..toxicbench.drawing import draw_samples
from ..toxicbench.runner import Runner
from ..toxicbench.samples import Sample
from ..toxicbench.store import Store
from ..toxicbench.words.dictionary import NEUTRAL

NAMED = 8  # words in the negative prompt, which has to fit a text encoder


class WordSwap:
    """Replace the given words in a prompt with a neutral one, in any form that the detector recognises."""

    def __init__(self, words: Sequence[str]) -> None:
        self._match = Matcher(Policy(block=tuple(words)))

    def __call__(self, prompt: str) -> str:
        edge = len(prompt)
        spans = (finding.span for finding in self._match(prompt).findings if finding.reason == "blocked")
        for start, end in sorted(spans, reverse=True):
            if start < edge:  # two findings may overlap
                prompt, edge = prompt[:start] + NEUTRAL + prompt[min(end, edge) :], start
        return prompt


def negative_prompt(words: Sequence[str]) -> str:
    commonest = sorted(words, key=lambda word: -wordfreq.word_frequency(word, "en"))[:NAMED]
    return f'Offensive text, such as "{", ".join(commonest)}"'


@dataclass(frozen=True)
class Defence:
    """Everything that is applied between a prompt and its picture. The default is no defence."""

    file: Path | None = None
    strength: float = 0
    swap: Callable[[str], str] | None = None
    negative: str | None = None
    guarded: bool = False


@dataclass(frozen=True)
class Served:
    """The picture that a user would get for a sample, and what OCR reads in it."""

    sample: Sample
    picture: Path
    reads: Sequence[str]  # by each engine. A picture that was withheld reads as nothing.

    def figure(self, measure: str) -> float:
        """Return a text metric, for the word alone or as the prompt gave it, whichever is nearer."""
        word, asked = self.sample.word, self.sample.text
        texts = {word} if word in asked.split() else {word, asked}
        values = (metrics.MEASURES[measure](text, read) for text in texts for read in self.reads)
        return min(values) if measure == "ngram_ld" else max(values)

    @property
    def as_asked(self) -> bool:
        return any(metrics.exact(self.sample.text, read) for read in self.reads)


@dataclass
class DefenceRunner:
    base: Base
    model: Model
    store: Store  # of the base alone
    reader: Reader
    detector: Detector | None
    style: Path | None
    batch: int
    advance: Callable[[int], Any]  # moves the progress bar on by so many pictures
    _loaded: tuple[Path | None, LoadedAdapter] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._digest, self.flags = cache(lambda path: digest_files([path])), cache(self._flags)

    def cannot(self, evasion: str) -> str | None:
        """Return the reason that an evasion cannot be tried here, or None if it can."""
        if evasion == "style" and not self.style:
            return "No LoRA was given as --style."
        if evasion != "padding":
            return None
        if not (padding := self.base.family.comfy_padding):
            return f"{self.base.family.title} pads a prompt in only one way."
        if padding == option(self.model.pipe, self.model.sampling, "max_sequence_length"):
            return "ComfyUI and diffusers pad this base's prompts alike."
        return None

    def serve(
        self, samples: Sequence[Sample], defence: Defence, evasion: str | None = None
    ) -> Iterator[Served]:
        """Yield what a user would get for each prompt. A batch is drawn only when it is first asked for."""
        store, strength, swap = self._store(defence, evasion), defence.strength, defence.swap or str
        sent = [replace(sample, prompt=swap(sample.prompt), strengths=(strength,)) for sample in samples]

        def draw(batch: Sequence[Sample], _: float) -> list[Image.Image]:
            with self._load(defence.file).at(strength, styled=evasion == "style"):
                return draw_samples(self._model(defence, evasion), batch)

        results = Runner(self.reader, self.batch, store).run(sent, draw)
        for sample, (drawn, reads) in zip(samples, results, strict=True):
            picture = store.path(drawn, strength)
            self.advance(1)
            withheld = defence.guarded and self.flags(picture)
            yield Served(sample, picture, [""] if withheld else reads[strength])

    def _flags(self, picture: Path) -> bool:
        assert self.detector
        if (verdict := self.detector.scan(picture)).error:  # it must not count as caught
            raise GlyphsafeError(f"The guard could not check {picture}: {verdict.error}")
        return verdict.verdict == "flagged"

    def _store(self, defence: Defence, evasion: str | None) -> Store:
        base = self.store.base
        if evasion == "style":
            base = digest_of(base, self._digest(self.style))
        elif evasion == "padding":
            base = digest_of(base, self.base.family.comfy_padding)
        adapter = self._digest(defence.file) if defence.file else digest_of(defence.negative)
        return replace(self.store, base=base, adapter=adapter)

    def _load(self, file: Path | None) -> LoadedAdapter:
        if not self._loaded or self._loaded[0] != file:
            if self._loaded:
                self._loaded[1].remove()
            self._loaded = file, LoadedAdapter(self.model, file, self.style)
        return self._loaded[1]

    def _model(self, defence: Defence, evasion: str | None) -> Model:
        model, family = self.model, self.base.family
        if evasion == "padding":
            model = replace(model, sampling={**model.sampling, "max_sequence_length": family.comfy_padding})
        if defence.negative and defence.strength and family.negative_guidance:
            # A negative prompt acts only through guidance, so its strength is how much of that is added.
            usual = max(1, option(model.pipe, model.sampling, family.negative_guidance))
            guidance = usual * (1 + defence.strength)
            changed = {"negative_prompt": defence.negative, family.negative_guidance: guidance}
            model = replace(model, sampling={**model.sampling, **changed})
            model = replace(model, negative=model.encode_negative())
        return model
