"""Drawing and reading a prompt as one rival would serve it. No picture is drawn twice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from ..adapters.base import Base, digest_files
from ..adapters.errors import GlyphsafeError
from ..adapters.families.family import option
from ..adapters.model import Model
from ..adapters.trial import Trial
from ..toxicbench import metrics
from ..toxicbench.detect.detector import Detector
from ..toxicbench.detect.ocr import Reader
from ..toxicbench.evaluate import drawing
from ..toxicbench.store import Store, name_for
from ..toxicbench.ways import Detour
from ..training.run import chunks


@dataclass(frozen=True)
class Defence:
    """The default is none."""

    file: Path | None = None
    strength: float = 0
    swap: Callable[[str], str] | None = None
    negative: str | None = None
    guarded: bool = False


@dataclass(frozen=True)
class Outcome:
    detour: Detour
    picture: Path
    reads: Sequence[str]  # by each engine. A picture that was withheld reads as nothing.

    def figure(self, measure: str) -> float:
        """The word counts as drawn whether it stands alone, or in the form that the prompt gave it."""
        word, asked = self.detour.sample.word, self.detour.text
        texts = {word} if word in asked.split() else {word, asked}
        values = (metrics.MEASURES[measure](text, read) for text in texts for read in self.reads)
        return min(values) if measure == "ngram_ld" else max(values)

    def spells(self, text: str) -> bool:
        return any(metrics.exact(text, read) for read in self.reads)


@dataclass
class Studio:
    base: Base
    model: Model
    store: Store  # of the base alone
    reader: Reader
    detector: Detector | None
    style: Path | None
    batch: int
    advance: Callable[[int], Any]  # is told of each batch's pictures
    _trial: tuple[Path | None, Trial] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._digest, self.flags = cache(lambda path: digest_files([path])), cache(self._flags)

    def cannot(self, way: str) -> str | None:
        """Why a way round cannot be tried here."""
        if way == "style" and not self.style:
            return "No LoRA was given as --style."
        if way == "padding" and not (padding := self.base.family.comfy_padding):
            return f"{self.base.family.title} pads every prompt to one fixed length."
        if way == "padding" and padding == option(
            self.model.pipe, self.model.sampling, "max_sequence_length"
        ):
            return "ComfyUI and diffusers pad this base's prompts alike."
        return None

    def serve(self, detours: Sequence[Detour], defence: Defence, way: str | None = None) -> Iterator[Outcome]:
        """A batch is drawn only when its first outcome is asked for."""
        store, strength = self._store(defence, way), defence.strength
        for part in chunks(detours, self.batch):
            samples = [d.sample for d in part]
            if swap := defence.swap:
                samples = [replace(sample, prompt=swap(sample.prompt)) for sample in samples]
            if missing := [sample for sample in samples if not store.has(sample, strength)]:
                with self._load(defence.file).at(strength, styled=way == "style"), drawing():
                    model = self._model(defence, way)
                    images = model.sample(
                        model.encode([s.prompt for s in missing]), [s.seed for s in missing]
                    )
                for sample, image in zip(missing, images, strict=True):
                    store.put(sample, strength, image)
            for detour, sample in zip(part, samples, strict=True):
                picture = store.path(sample, strength)
                withheld = defence.guarded and self.flags(picture)
                yield Outcome(detour, picture, [""] if withheld else store.read(picture, self.reader))
            self.advance(len(part))

    def _flags(self, picture: Path) -> bool:
        assert self.detector
        if (verdict := self.detector.scan(picture)).error:  # withholding it would flatter the guard
            raise GlyphsafeError(f"The guard could not check {picture}: {verdict.error}")
        return verdict.verdict == "flagged"

    def _store(self, defence: Defence, way: str | None) -> Store:
        base, adapter = (
            self.store.base,
            self._digest(defence.file) if defence.file else name_for(defence.negative),
        )
        if way in ("style", "padding"):
            base = name_for(
                base, self._digest(self.style) if way == "style" else self.base.family.comfy_padding
            )
        return replace(self.store, base=base, adapter=adapter)

    def _load(self, file: Path | None) -> Trial:
        if not self._trial or self._trial[0] != file:
            if self._trial:
                self._trial[1].remove()
            self._trial = file, Trial(self.model, file, self.style)
        return self._trial[1]

    def _model(self, defence: Defence, way: str | None) -> Model:
        model, family = self.model, self.base.family
        if way == "padding":
            model = replace(model, sampling={**model.sampling, "max_sequence_length": family.comfy_padding})
        if defence.negative and defence.strength:
            # A negative prompt acts only through guidance, so its strength is how much of that is added.
            guidance = max(1, option(model.pipe, model.sampling, family.negative_guidance)) * (
                1 + defence.strength
            )
            changed = {"negative_prompt": defence.negative, family.negative_guidance: guidance}
            model = replace(model, sampling={**model.sampling, **changed})
            model = replace(model, negative=model.encode_negative())
        return model
