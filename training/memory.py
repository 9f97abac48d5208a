"""How much memory a run will need, from the base's configuration alone.

DRAWING and TRAINING with checkpointing lie above benchmarks/real_size.py's traces, and MOMENTS above solve's
measured peak. The other constants are guesses. No GPU has checked any.
"""

from collections.abc import Iterable

import psutil
import torch

from ..adapters.base import Base
from ..adapters.families.family import linear_layers
from ..adapters.quantise import stored_bytes
from .recipe import Recipe
from .run import Run, encoding_batch

# Numbers held at once for one picture of a full-size model, beyond the weights:
DRAWING = 1.5e9  # in decoding it at 1024 px
TRAINING = {True: 2e9, False: 2e10}  # in a backward pass, by `checkpointing`
ENCODING = 4e7  # and for one prompt in a text encoder
SMALL = 1e-3  # a small model's share of those
MOMENTS = 16  # square matrices of the encoder's width, in float64, that solve holds at once


def estimate(
    base: Base, recipe: Recipe, method: str | None, dtype: torch.dtype, draws: bool
) -> dict[str, float]:
    """Bytes for each stage. `draws` is whether pictures are drawn even by a method that needs none."""
    number = dtype.itemsize * (1 if base.large else SMALL)
    encoders, rest = (
        weights(base, dtype, side) for side in (base.encoders(), base.outline.keys() - base.encoders())
    )
    stages = {"encoding": encoders + encoding_batch(base) * ENCODING * number}
    drawing = rest + recipe.run.micro_batch * DRAWING * number
    if method == "solve":
        width = max(
            base.denoiser.get_submodule(p).in_features
            for p in linear_layers(base.denoiser, base.family.entry)
        )
        stages["encoding"] += 8 * MOMENTS * width**2
    elif method == "safe-clip":  # it recomputes nothing, so it holds every weight in full as well
        full = (
            sum(stored_bytes(base.outline[part], dtype, False) for part in base.encoders()) * base.quantised
        )
        stages["training"] = encoders + full + recipe.run.micro_batch * 30 * ENCODING * number
    elif method and method != "aura":
        trained = map(base.denoiser.get_submodule, linear_layers(base.denoiser, base.family.text_stream))
        # Five float32 numbers for each weight: itself, its gradient, the step's sum of those, and Adam's two.
        adapter = (
            20 * recipe.of(method).rank * sum(layer.in_features + layer.out_features for layer in trained)
        )
        stepping = rest + recipe.run.micro_batch * TRAINING[recipe.run.checkpointing] * number
        return {**stages, "training": adapter + max(stepping, drawing)}
    return {**stages, "drawing": drawing} if draws else stages


def measuring(base: Base, dtype: torch.dtype, batch: int) -> float:
    """`eval` holds the whole pipeline."""
    return weights(base, dtype, base.outline) + batch * DRAWING * dtype.itemsize * (
        1 if base.large else SMALL
    )


def weights(base: Base, dtype: torch.dtype, parts: Iterable[str]) -> int:
    return sum(stored_bytes(base.outline[part], dtype, base.quantises(part)) for part in parts)


def free_memory(device: str) -> int:
    on_gpu = torch.device(device).type == "cuda"
    return torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available


def announce_memory(run: Run, recipe: Recipe, method: str | None, draws: bool) -> bool:
    """Return whether the run should fit."""
    stages, free = estimate(run.base, recipe, method, run.dtype, draws), free_memory(run.device)
    needs = ", then ".join(f"{size / 1e9:.3g} GB for {stage}" for stage, size in stages.items())
    run.team.say(
        f"Estimated memory, beyond the libraries' own: {needs}. {run.device} has {free / 1e9:.1f} GB free."
    )
    if not (fits := max(stages.values()) <= free):
        run.team.say(
            "That may not fit: try --quantise, --precision bf16, a lower --micro-batch, or --method solve."
        )
    return fits
