"""Estimate the memory that a run will need, from the base's configuration alone.

DRAWING, and TRAINING with checkpointing, are set above the peaks that benchmarks/real_size.py traces. The
other constants are guesses. benchmarks/gpu_build.py compares an estimate with a GPU's real peak.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ...adapters.bases.base import Base
from ...adapters.bases.quantise import stored_bytes
from ...adapters.family import linear_layers
from ..config.method import Method, Needs
from ..config.recipe import Recipe, RunSettings
from .run import Run, encoding_batch

logger = logging.getLogger(__name__)

# Activations (a count of numbers, not bytes) held at once for one image of a full-size model:
DRAWING = 1.5e9  # to decode it at 1024 px
TRAINING = {True: 2e9, False: 2e10}  # in a backward pass, with and without gradient checkpointing
ENCODING = 4e7  # for one prompt in a text encoder
FIXED = 0.15  # the share of those that does not shrink with the image
SMALL = 1e-3  # the share of those that a small model needs
WITHOUT_DENOISER = {"encoding", "reading prompts", "the classifier"}  # stages that load few of its blocks


@dataclass(frozen=True)
class Footprint:
    """The bytes that one base needs for each kind of work. A method's `needs` adds these up."""

    base: Base
    dtype: torch.dtype
    settings: RunSettings

    @property
    def encoding(self) -> float:
        return self._encoders + encoding_batch(self.base) * _activations(self.base, self.dtype, ENCODING)

    @property
    def encoded_prompt(self) -> float:
        """Return the bytes that one encoded prompt takes in the cache."""
        family = self.base.family
        width = family.entry_inputs * self._layers(family.entry)[0].in_features
        return family.usual_tokens * width * self.dtype.itemsize

    @property
    def opening(self) -> float:
        """Return the bytes of the denoiser with only its first two blocks."""
        lists = [child for child in self.base.denoiser.children() if isinstance(child, torch.nn.ModuleList)]
        blocks = (
            block for each in lists for block in each if all(block is not kept for kept in lists[0][:2])
        )
        later = sum(stored_bytes(block, self.dtype, self.base.quantised) for block in blocks)
        return weights(self.base, self.dtype, [self.base.family.denoiser]) - later

    @property
    def text_blocks(self) -> float:
        """Return the bytes of the blocks that see only the prompt."""
        blocks = self.base.family.text_blocks
        assert blocks
        weights = (each for key, each in self.base.denoiser.named_parameters() if blocks.needs(key))
        return self.dtype.itemsize * sum(weight.numel() for weight in weights)

    @property
    def drawing(self) -> float:
        return self._without_encoders + self._micro_batch(DRAWING * _area(self.base))

    @property
    def through_denoiser(self) -> float:
        """Return the peak of a gate that is trained through the denoiser, and checked beside the encoders."""
        return max(self.denoiser_training(1), self.drawing + self.encoding)

    @property
    def encoder_training(self) -> float:
        """Return the peak of training the text encoders, where a quantised weight is also held in full."""
        parts = (self.base.components[name] for name in self.base.encoders())
        full = sum(stored_bytes(part, self.dtype, False) for part in parts) if self.base.quantised else 0
        return self._encoders + full + self._micro_batch(30 * ENCODING)

    def denoiser_training(self, rank: int) -> float:
        """Return the peak of training a LoRA on the text stream, with previews between the steps."""
        layers = self._layers(self.base.family.text_stream)
        # Five float32 values for each weight: itself, its gradient, the accumulated gradient, and Adam's two.
        adapter = 20 * rank * sum(layer.in_features + layer.out_features for layer in layers)
        stepping = self._without_encoders + self._micro_batch(
            TRAINING[self.settings.checkpointing] * _area(self.base)
        )
        return adapter + max(stepping, self.drawing)

    def _layers(self, pattern: str) -> list[Any]:
        return list(map(self.base.denoiser.get_submodule, linear_layers(self.base.denoiser, pattern)))

    @property
    def _encoders(self) -> int:
        return weights(self.base, self.dtype, self.base.encoders())

    @property
    def _without_encoders(self) -> int:
        return weights(self.base, self.dtype, self.base.components.keys() - self.base.encoders())

    def _micro_batch(self, numbers: float) -> float:
        return self.settings.micro_batch * _activations(self.base, self.dtype, numbers)


def estimate(base: Base, recipe: Recipe, method: Method | None, dtype: torch.dtype, draws: bool) -> Needs:
    """Return what a run needs. `draws` is whether it also generates images, as validation does."""
    footprint = Footprint(base, dtype, recipe.run)
    needs = method.needs(footprint, recipe.settings) if method else Needs({})
    stages = {"encoding": footprint.encoding} | needs.memory
    if draws and not (method and method.loads_denoiser(base.family)):
        stages["generating images"] = footprint.drawing
    return Needs(stages, needs.cache)


def measuring(base: Base, dtype: torch.dtype, batch: int, staged: bool = False) -> float:
    """Return the bytes that `eval` needs. If `staged`, it frees the text encoders before it samples."""
    encoders = weights(base, dtype, base.encoders())
    rest = (
        weights(base, dtype, base.components)
        - encoders
        + batch * _activations(base, dtype, DRAWING * _area(base))
    )
    return max(encoders + _activations(base, dtype, ENCODING), rest) if staged else encoders + rest


def weights(base: Base, dtype: torch.dtype, parts: Iterable[str]) -> int:
    return sum(stored_bytes(base.components[part], dtype, base.quantises(part)) for part in parts)


def available_memory(device: str) -> int:
    on_gpu = torch.device(device).type == "cuda"
    return torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available


def trains_through_denoiser(run: Run) -> bool:
    """Tell whether to train a gate through a denoiser that it could do without.

    Text blocks with no output norms can replace a token by themselves.
    """
    blocks = run.base.family.text_blocks
    return bool(blocks and blocks.norms) and denoiser_fits(run)


def denoiser_fits(run: Run) -> bool:
    """Tell whether the whole denoiser can run beside the text encoders. On a CPU that takes days."""
    if not run.base.large or run.device == "cpu":
        return not run.base.large
    held = torch.cuda.memory_reserved(run.device) if torch.device(run.device).type == "cuda" else 0
    needed = Footprint(run.base, run.dtype, run.settings).through_denoiser
    return all(run.processes.gather(needed <= available_memory(run.device) + held))


def adds_denoiser(run: Run, recipe: Recipe, method: Method | None) -> bool:
    """Tell whether the run loads a whole denoiser that its method does not need, because there is room."""
    optional = method and method.is_gate and not method.loads_denoiser(run.base.family)
    return bool(optional and recipe.settings.learn and trains_through_denoiser(run))


def main_memory(base: Base, dtype: torch.dtype, stages: Mapping[str, float], whole: bool = False) -> float:
    """Return the bytes of system RAM that a run on a GPU needs. With `whole`, it loads all parts at once.

    Weights pass through RAM before they are quantised, and a gate keeps its cached activations there.
    """
    sizes = {name: stored_bytes(part, dtype, False) for name, part in base.components.items()}
    encoders = sum(sizes[name] for name in base.encoders())
    rest = sum(sizes.values()) - encoders if stages.keys() - WITHOUT_DENOISER else 0
    return max(encoders + rest if whole else max(encoders, rest), stages.get("the classifier", 0))


def main_memory_shortfall(device: str, needed: float) -> str | None:
    """Describe a lack of system RAM on a CUDA machine. Other devices have no separate memory."""
    if torch.device(device).type != "cuda" or needed <= (free := available_memory("cpu")):
        return None
    return f"about {needed / 1e9:.3g} GB of system RAM, but only {free / 1e9:.3g} GB are free"


def check_memory(run: Run, recipe: Recipe, method: Method | None, draws: bool) -> bool:
    """Log the estimate, and return whether the run should fit."""
    stages, free = estimate(run.base, recipe, method, run.dtype, draws).memory, available_memory(run.device)
    if adds_denoiser(run, recipe, method):
        stages["the whole denoiser"] = Footprint(run.base, run.dtype, run.settings).through_denoiser
    needs = ", then ".join(f"{size / 1e9:.3g} GB for {stage}" for stage, size in stages.items())
    logger.info(
        f"Estimated memory: {needs}, plus the libraries' own. {run.device} has {free / 1e9:.1f} GB free."
    )
    if not (fits := max(stages.values()) <= free):
        logger.warning("That may not fit: try --quantise, --precision bf16 or a lower --micro-batch.")
    if short := main_memory_shortfall(run.device, main_memory(run.base, run.dtype, stages)):
        logger.warning(f"It needs {short}: close other programs, or use a machine with more.")
    return fits and not short


def _area(base: Base) -> float:
    """Return the memory of one of the base's images, relative to that of a 1024 px image."""
    height, width = (base.sampling.get(side) or 1024 for side in ("height", "width"))
    return FIXED + (1 - FIXED) * height * width / 1024**2


def _activations(base: Base, dtype: torch.dtype, numbers: float) -> float:
    return numbers * dtype.itemsize * (1 if base.large else SMALL)
