"""Run the steps that train a small model, with checkpoints."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from glyphsafe.core.files import atomic

from .muon import Muon

SAVE_EVERY = 200
# The weights that Muon trains: those inside the network, and the first to read the text.
HIDDEN = re.compile(
    r"\.attn|attention|\.ff|feed_forward|proj_mlp|resnets.+conv|(context|cap)_embedder|encoder_hid_proj"
)


@dataclass(frozen=True)
class Phase:
    """A phase is one rise and fall of the learning rate, on the corpus's first `rows`."""

    rows: int
    steps: int
    learning_rate: float


def run_phases(
    model: torch.nn.Module,
    phases: Sequence[Phase],
    backward: Callable[[Phase, int], dict[str, float]],
    checkpoint: Path,
    bf16: bool = False,
) -> None:
    """Train the model, resuming from `checkpoint` if that exists.

    `backward` leaves a step's gradients in the model, and returns figures to show. `bf16` is for Muon.
    """
    optimisers, start = _optimisers(model), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for part, state in zip([model, *optimisers], saved["states"], strict=True):
            part.load_state_dict(state)
        start = saved["step"]
        torch.set_rng_state(saved["random"])

    plan = [(phase, step) for phase in phases for step in range(phase.steps)]
    bar = tqdm(plan[start:], initial=start, total=len(plan), desc="Denoiser", mininterval=10)
    for done, (phase, step) in enumerate(bar, start + 1):
        bar.set_postfix(backward(phase, step), refresh=False)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate = phase.learning_rate * min((step + 1) / 50, 1, 2 * (1 - step / phase.steps))
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            with torch.autocast("cpu", enabled=bf16):
                optimiser.step()
            optimiser.zero_grad()
        if done % SAVE_EVERY == 0 or done == len(plan):
            states = [part.state_dict() for part in [model, *optimisers]]
            with atomic(checkpoint) as draft:
                torch.save({"step": done, "states": states, "random": torch.get_rng_state()}, draft)


def _optimisers(model: torch.nn.Module) -> list[Any]:
    matrices, others = [], []
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and HIDDEN.search(name):
            matrices.append(parameter)
        else:
            others.append(parameter)
    return [
        Muon(matrices, lr=0, weight_decay=0.05),
        torch.optim.AdamW(others, lr=0, betas=(0.9, 0.98), fused=True),
    ]
