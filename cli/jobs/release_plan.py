"""Estimate the memory and the disk space that the rest of one family's release needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from ...adapters.header import AdapterSettings, Header
from ...core.devices import choose_device
from ...core.files import cache_folder
from ...core.text import digest
from ...toxicbench.drawing import drawing_batch
from ...toxicbench.evaluate import plan_evaluation
from ...toxicbench.samples import Sample
from ...toxicbench.subjects import encodes_first
from ...toxicbench.words.splits import Words
from ...training.config.method import Needs
from ...training.engine import memory
from .release_folder import ReleaseFolder

# Bytes, for a small base and for a full-size one.
IMAGE = {False: 1e4, True: 1.5e6}
OUTPUT = {False: 1e8, True: 1e9}  # the adapter, its checkpoint and report.html
SMALL_CACHE = 1.5e9


@dataclass(frozen=True)
class ReleasePlan:
    folder: ReleaseFolder
    words: Words  # those to measure
    device: str

    def describe(self, downloads: float) -> str:
        base, free = self.folder.base, memory.available_memory(self.device)
        stage, peak = self._peak(base.quantised)
        return (
            f"Plan for {base.title}, with the {self.folder.training.method.name} method:\n"
            f"  Downloads  {downloads / 1e9:.3g} GB\n"
            f"  Disk       {(self.cache + sum(size for _, size in self.disk)) / 1e9:.3g} GB more\n"
            f"  Memory     {peak / 1e9:.3g} GB, for {stage}; {self.device} has {free / 1e9:.3g} GB free\n"
            f"  Images     {self._images:,} to measure"
        )

    def memory_shortfalls(self) -> Iterator[str]:
        base, free = self.folder.base, memory.available_memory(self.device)
        (stage, peak), least = self._peak(base.quantised), self._peak(quantised=True)[1]
        if peak > free:
            cure = f", so add --quantise, which needs {least / 1e9:.3g}" if least <= free else ""
            has = f"{self.device} has {free / 1e9:.3g} GB free"
            yield f"{base.name} needs about {peak / 1e9:.3g} GB for {stage}, and {has}{cure}"
        dtype = max(self.dtype, choose_device(self.device)[1], key=lambda each: each.itemsize)
        needed = memory.main_memory(base, dtype, self._stages(False), whole=not self._frees_encoders)
        if short := memory.main_memory_shortfall(self.device, needed):
            yield f"{base.name} needs {short}"

    @property
    def disk(self) -> list[tuple[Path, float]]:
        """Return the bytes that each folder gains, apart from downloads and training's cache."""
        folder, large = self.folder, self.folder.base.large
        images = IMAGE[large] * self._images
        return [(cache_folder(folder.training.run.cache), images), (folder.path, images + OUTPUT[large])]

    @property
    def cache(self) -> float:
        """Return the bytes that training may cache, with a margin."""
        large = self.folder.base.large
        wanted = SMALL_CACHE + (1.5 * self._training(False).cache if large else 0)
        return 0 if self.folder.weights.exists() else min(wanted, self.folder.training.run.cache_budget * 1e9)

    @cached_property
    def dtype(self) -> torch.dtype:
        """Return the dtype of training. Measuring uses the device's default."""
        return choose_device(self.device, self.folder.training.recipe(self.folder.base).run.precision)[1]

    def _peak(self, quantised: bool) -> tuple[str, float]:
        return max(self._stages(quantised).items(), key=lambda stage: stage[1])

    def _stages(self, quantised: bool) -> dict[str, float]:
        base, dtype = self.folder.base.changed(quantised=quantised), choose_device(self.device)[1]
        stages = {} if self.folder.weights.exists() else self._training(quantised).memory
        return stages | {
            "measuring": memory.measuring(base, dtype, drawing_batch(base), self._frees_encoders)
        }

    def _training(self, quantised: bool) -> Needs:
        base, training = self.folder.base.changed(quantised=quantised), self.folder.training
        return memory.estimate(base, training.recipe(base), training.method, self.dtype, draws=True)

    @property
    def _frees_encoders(self) -> bool:
        """Tell whether measuring frees the text encoders before it loads the denoiser."""
        in_encoder = self.folder.training.method.is_gate and self.folder.base.family.gate_encoder
        return encodes_first(self.folder.base, len(self._samples)) and not in_encoder

    @property
    def _images(self) -> int:
        return sum(len(sample.strengths) for sample in self._samples)

    @cached_property
    def _samples(self) -> list[Sample]:
        """Plan the evaluation for a stand-in header that lists the words which will be trained."""
        folder = self.folder
        trained = tuple(map(digest, folder.words.to_suppress()))
        header = Header(folder.base.family.name, "", "", "", AdapterSettings(), 0, trained, ())
        samples, probes = plan_evaluation(folder.base, self.words, header, folder.measuring)
        return [*samples, *probes]
