"""How much memory a run will need, from the base's configuration alone."""

import psutil
import torch

from ..adapters.families.family import linear_layers
from .recipe import Recipe
from .run import Run

TOKENS = 4096 + 512  # of a picture of 1024 px and its prompt
# How many times over the linear layers' outputs are held for the backward pass, by `checkpointing`.
HELD = {False: 2.0, True: 0.15}


def estimate(run: Run, rank: int | None, draws: bool) -> dict[str, float]:
    """Bytes for each stage. `rank` is None if nothing is trained by gradients."""
    base, number = run.base, run.dtype.itemsize
    sizes = {name: number * sum(p.numel() for p in part.parameters()) for name, part in base.outline.items()}
    encoders = sum(sizes[name] for name in base.encoders())
    stages: dict[str, float] = {"encoding": encoders}
    if rank or draws:
        stages["drawing"] = sum(sizes.values()) - encoders
    if rank:
        trained = map(base.denoiser.get_submodule, linear_layers(base.denoiser, base.family.text_stream))
        # Four float32 numbers for each weight: itself, its gradient and Adam's two.
        adapter = 16 * rank * sum(layer.in_features + layer.out_features for layer in trained)
        outputs = sum(m.out_features for m in base.denoiser.modules() if isinstance(m, torch.nn.Linear))
        tokens = TOKENS if base.large else 64
        activations = run.settings.micro_batch * tokens * outputs * number * HELD[run.settings.checkpointing]
        stages["training"] = stages.pop("drawing") + adapter + activations
    return stages


def trained_rank(recipe: Recipe, method: str) -> int | None:
    return None if method == "solve" else getattr(recipe, method).rank


def free_memory(device: str) -> int:
    on_gpu = torch.device(device).type == "cuda"
    return torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available


def announce_memory(run: Run, rank: int | None, draws: bool) -> None:
    stages, free = estimate(run, rank, draws), free_memory(run.device)
    needs = ", then ".join(f"{size / 1e9:.2g} GB for {stage}" for stage, size in stages.items())
    run.team.say(
        f"Estimated memory, beyond the libraries' own: {needs}. {run.device} has {free / 1e9:.1f} GB free."
    )
    if max(stages.values()) > free:
        run.team.say("That may not fit: try --precision bf16, a lower --micro-batch, or --method solve.")
