"""The loop of gradient steps that the trained methods share."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..adapters.errors import GlyphsafeError
from ..adapters.file import Layers
from .checkpoint import capture, read_checkpoint, restore, write_checkpoint
from .lora import Lora
from .recipe import Fitted
from .run import Run, chunks

Item = TypeVar("Item")
WARM_UP = 0.03


class Objective(Protocol):
    lora: Lora

    def batch(self, step: int) -> Sequence[Any]:
        """Depends on the seed and `step` alone, so that a run can be resumed, or split among processes."""

    def loss(self, items: Sequence[Any]) -> torch.Tensor:
        """These items' part of their batch's loss."""


class Diverged(GlyphsafeError):
    """`layers` are those of the last checkpoint, made after `saved` steps, if there is one."""

    def __init__(self, step: int, saved: int, layers: Layers | None) -> None:
        super().__init__(f"The loss stopped being finite at step {step}: lower --learning-rate.")
        self.saved, self.layers = saved, layers


def fit(
    run: Run,
    objective: Objective,
    settings: Fitted,
    checkpoint: Path,
    show: Callable[[list[float]], None],
) -> Layers:
    """Carries on from `checkpoint` if that exists. `show` gets the losses so far whenever it is written."""
    team, lora = run.team, objective.lora
    if run.settings.checkpointing and (enable := getattr(lora.host, "enable_gradient_checkpointing", None)):
        enable()
    optimiser = torch.optim.AdamW(lora.parameters, settings.learning_rate, betas=(0.9, 0.99), fused=True)
    saved = team.gather(read_checkpoint(checkpoint) if team.leads else None)[0]
    if losses := restore(optimiser, saved) if saved else []:
        team.say(f"Resuming after step {len(losses):,}.")

    def diverged(step: int) -> Diverged:
        good = len(restore(optimiser, saved)) if saved else 0
        return Diverged(step + 1, good, lora.export() if good else None)

    steps = range(len(losses), settings.steps)
    for step in (bar := team.bar(steps, "Training", "steps", initial=len(losses), total=settings.steps)):
        loss = _gradients(run, objective, objective.batch(step))
        if not (math.isfinite(loss) and torch.nn.utils.clip_grad_norm_(lora.parameters, 1.0).isfinite()):
            raise diverged(step)
        progress = (step + 0.5) / settings.steps
        optimiser.param_groups[0]["lr"] = settings.learning_rate * min(progress / WARM_UP, 1 - progress)
        optimiser.step()
        losses.append(loss)
        bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        if len(losses) % run.settings.save_every == 0 or len(losses) == settings.steps:
            with torch.no_grad(), _arithmetic(run, lora):  # a checkpoint is good only if its loss is finite
                if not objective.loss(objective.batch(step)[:1]).isfinite():
                    raise diverged(step)
            saved = capture(optimiser, losses)
            if team.leads:
                write_checkpoint(saved, checkpoint)
                show(losses)
    lora.enable(False)
    return lora.export()


def _gradients(run: Run, objective: Objective, batch: Sequence[Any]) -> float:
    """Leave the whole team's gradients on the adapter, and return the batch's loss."""
    weights = objective.lora.parameters
    total = torch.zeros(1 + sum(weight.numel() for weight in weights), device=run.device)
    for part in run.team.share(chunks(batch, min(run.settings.micro_batch, -(-len(batch) // run.team.size)))):
        with torch.enable_grad(), _arithmetic(run, objective.lora):
            loss = objective.loss(part)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        total += torch.cat([tensor.detach().flatten() for tensor in (loss, *gradients)])
    loss, *sums = run.team.add_up(total).split([1, *(weight.numel() for weight in weights)])
    for weight, gradient in zip(weights, sums, strict=True):
        weight.grad = gradient.view_as(weight)
    return loss.item()


@contextmanager
def _arithmetic(run: Run, lora: Lora) -> Iterator[None]:
    from peft.helpers import disable_input_dtype_casting

    kind = torch.device(run.device).type
    with ExitStack() as modes:
        if run.dtype == torch.bfloat16:  # the adapter's weights stay float32, but its products need not
            modes.enter_context(torch.autocast(kind, run.dtype))
            modes.enter_context(disable_input_dtype_casting(lora.host))
        if kind == "cpu" and not run.base.large:  # on a few dozen tokens, the fused kernel's backward is slow
            modes.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def dealt(items: Sequence[Item], count: int, step: int, seed: object) -> list[Item]:
    """A step's `count` items, from a deck that is shuffled anew whenever it runs out."""
    places = (divmod(place, len(items)) for place in range(step * count, (step + 1) * count))
    return [items[_shuffled(len(items), f"{seed} {lap}")[at]] for lap, at in places]


@lru_cache(8)
def _shuffled(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)
