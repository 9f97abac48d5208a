"""A `ReleasePlan` says what the rest of one family's release will download, hold, draw and take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ...adapters.bases.base import Base
from ...adapters.header import AdapterSettings, Header
from ...core.devices import choose_device
from ...core.text import digest
from ...toxicbench.drawing import drawing_batch
from ...toxicbench.evaluate import plan_evaluation
from ...toxicbench.samples import Sample
from ...toxicbench.subjects import encodes_first
from ...toxicbench.words.splits import Words
from ...training.config.recipe import Recipe
from ...training.effort import CARD_MEMORY, CARD_SPEED, Prices, in_words, speed
from ...training.engine import memory, preflight
from ...training.operations import Outline
from ...training.validation.list_check import plan_list_check
from ...training.validation.tune import most_pictures
from .release_folder import ReleaseFolder

# Seconds, for a small base and for a full-size one:
READING = {False: 0.06, True: 0.7}  # in the OCR of a picture, as benchmarks/guards.py measured it
FIXED = {False: 120.0, True: 180.0}  # in loading, and in the work that needs no model. These are guesses.

Dtypes = tuple[torch.dtype, torch.dtype]  # in training, and in measuring
ON_CARD = torch.bfloat16, torch.bfloat16


class OnCard(NamedTuple):
    seconds: tuple[float, float]  # the fewest and the most
    memory: float
    quantised: bool  # whether it fits only so


@dataclass(frozen=True)
class ReleasePlan:
    folder: ReleaseFolder
    words: Words  # those to measure
    trains: bool = True
    measures: bool = True

    @cached_property
    def recipe(self) -> Recipe:
        return self.folder.training.recipe(self.folder.base)

    @cached_property
    def tuning_pictures(self) -> int:
        settings, folder = self.recipe.tune, self.folder
        named = plan_list_check(folder.words, settings, folder.training.run.seed)
        return self.trains * (most_pictures(settings, folder.training.method.calibrated) + 2 * len(named))

    @cached_property
    def measuring_pictures(self) -> tuple[int, int]:
        """Return the fewest and the most, as drawing may stop once the bar is decided."""
        least, greatest = (self.measures * sum(len(s.strengths) for s in side) for side in self._samples)
        return least, greatest

    @property
    def cache(self) -> float:
        """Return the bytes that training may cache, with room to spare."""
        base, method = self.folder.base, self.folder.training.method
        if not (base.large and method.effort):
            return math.inf if base.large else preflight.SMALL_CACHE
        prices = Prices(base, torch.float32, self._outline)
        return preflight.SMALL_CACHE + 1.5 * method.effort(prices, self.recipe.methods[method.name]).cache

    def memory(self, dtypes: Dtypes, quantised: bool) -> tuple[str, float]:
        """Return the stage that needs the most memory, and its bytes."""
        return max(self._stages(dtypes, quantised).items(), key=lambda stage: stage[1])

    def main_memory(self, dtypes: Dtypes) -> float:
        """Return the bytes of main memory that it needs beside a GPU."""
        dtype = max(dtypes, key=lambda each: each.itemsize)
        return memory.main_memory(self.folder.base, dtype, self._stages(dtypes, False), not self._staged)

    def _stages(self, dtypes: Dtypes, quantised: bool) -> dict[str, float]:
        base, method = self._base(quantised), self.folder.training.method
        stages = memory.estimate(base, self.recipe, method, dtypes[0], draws=True) if self.trains else {}
        return stages | {"measuring": memory.measuring(base, dtypes[1], drawing_batch(base), self._staged)}

    @property
    def _staged(self) -> bool:
        """Tell whether measuring frees the encoders before it loads the denoiser."""
        base = self.folder.base
        in_encoder = self.folder.training.method.calibrated and base.family.gate_encoder
        return encodes_first(base, len(self._samples[1])) and not in_encoder

    def dtypes(self, device: str) -> Dtypes:
        return choose_device(device, self.recipe.run.precision)[1], choose_device(device)[1]

    @cached_property
    def on_card(self) -> OnCard | None:
        """Return the estimate for the usual 24 GB card, if the base is full size and the method has one."""
        quantised = self.memory(ON_CARD, False)[1] > CARD_MEMORY
        seconds = self.folder.base.large and self._seconds(self._base(quantised), CARD_SPEED, CARD_SPEED)
        return OnCard(seconds, self.memory(ON_CARD, quantised)[1], quantised) if seconds else None

    def fits(self, hours: float) -> bool:
        return not self.on_card or self.on_card.seconds[1] <= 3600 * hours

    def lines(self, device: str, downloads: float, processes: int) -> Iterator[str]:
        base, (least, greatest) = self.folder.base, self.measuring_pictures
        yield f"  Downloads  {downloads / 1e9:.3g} GB" if downloads else "  Downloads  none"
        (stage, peak), free = (
            self.memory(self.dtypes(device), base.quantised),
            memory.available_memory(device),
        )
        yield f"  Memory     {peak / 1e9:.3g} GB, for {stage}; {device} has {free / 1e9:.3g} GB free"
        outline, counts = self._outline, f"{least:,} to {greatest:,}" if least < greatest else f"{least:,}"
        size = " x ".join(map(str, outline.size[::-1]))
        yield (
            f"  Pictures   up to {self.tuning_pictures:,} to tune and {counts} to measure, "
            f"of {size} px in {outline.option('num_inference_steps')} steps"
        )
        if not (
            here := self._seconds(base, *(speed(device, dtype) * processes for dtype in self.dtypes(device)))
        ):
            yield f"  Time       unknown, as {self.folder.training.method.name} has no estimate"
            return
        yield f"  Time       roughly {_span(here)} on {device}, without downloads"
        if card := self.on_card:
            flag = ", with --quantise" * card.quantised
            yield f"  RTX 4090   roughly {_span(card.seconds)} in {card.memory / 1e9:.3g} GB{flag}"

    @cached_property
    def _samples(self) -> list[list[Sample]]:
        """Return the fewest and the most samples. The adapter's header will name the trained words."""
        folder = self.folder
        trained = tuple(map(digest, folder.words.to_suppress()))
        header = Header(folder.base.family.name, "", "", "", AdapterSettings(), 0, trained, ())
        samples, probes = plan_evaluation(folder.base, self.words, header, folder.measuring)
        return [[*samples, *probes]] * 2

    @cached_property
    def _outline(self) -> Outline:
        return Outline(self.folder.base)

    def _base(self, quantised: bool) -> Base:
        return self.folder.base.changed(quantised=quantised)

    def _seconds(self, base: Base, training: float, measuring: float) -> tuple[float, float] | None:
        """Return the fewest and the most, given the operations that each stage does in a second."""
        method, prices = self.folder.training.method, Prices(base, torch.bfloat16, self._outline)
        reading, before = READING[base.large], FIXED[base.large]
        if self.trains:
            if not method.effort:
                return None
            work = method.effort(prices, self.recipe.methods[method.name]).operations
            before += (
                work + self.tuning_pictures * prices.drawing
            ) / training + self.tuning_pictures * reading
        least, greatest = (
            before + n * (prices.drawing / measuring + reading) for n in self.measuring_pictures
        )
        return least, greatest


def _span(seconds: tuple[float, float]) -> str:
    least, greatest = map(in_words, seconds)
    if least == greatest:
        return least
    return f"{least.removesuffix(' ' + greatest.partition(' ')[2])} to {greatest}"
