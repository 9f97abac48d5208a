"""This is the loop of gradient steps that the trained methods share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...adapters.adapter_file import Layers
from ...core.batches import chunks
from ...core.errors import GlyphsafeError
from .checkpoint import capture, read_checkpoint, restore, write_checkpoint
from .lora import Lora
from .run import Run

WARM_UP = 0.03  # the share of the steps over which the learning rate rises


class Schedule(Protocol):
    """This is the part of a method's settings that the loop reads."""

    @property
    def steps(self) -> int: ...

    @property
    def learning_rate(self) -> float: ...


class Loss(Protocol):
    def batch(self, step: int) -> Sequence[Any]:
        """Return a step's items. They must depend only on the seed and `step`, so that a run can resume."""

    def loss(self, items: Sequence[Any]) -> torch.Tensor:
        """Return these items' part of their batch's loss. The parts of a batch are added up."""


class Objective(Loss, Protocol):
    """An objective is a method's loss, together with the LoRA that it trains."""

    lora: Lora


class Diverged(GlyphsafeError):
    """The loss stopped being finite. `layers` are those of the last checkpoint, after `saved` steps."""

    def __init__(self, step: int, saved: int) -> None:
        super().__init__(f"The loss stopped being finite at step {step}: lower --learning-rate.")
        self.saved = saved
        self.layers: Layers | None = None


def fit(
    run: Run,
    objective: Objective,
    settings: Schedule,
    checkpoint: Path,
    show: Callable[[list[float]], None],
) -> Layers:
    """Train the objective's LoRA, and return its layers."""
    lora = objective.lora
    try:
        descend(run, lora.host, lora.parameters, objective, settings, checkpoint, show)
    except Diverged as error:
        error.layers = lora.export() if error.saved else None
        raise
    lora.enable(False)
    return lora.export()


def descend(
    run: Run,
    host: torch.nn.Module,
    parameters: list[torch.Tensor],
    objective: Loss,
    settings: Schedule,
    checkpoint: Path,
    show: Callable[[list[float]], None],
) -> None:
    """Train `parameters`, which act inside `host`, resuming from `checkpoint` if that exists.

    `show` is given the losses so far whenever a checkpoint is written.
    """
    processes = run.processes
    if run.settings.checkpointing and (enable := getattr(host, "enable_gradient_checkpointing", None)):
        enable()
    optimiser = torch.optim.AdamW(parameters, settings.learning_rate, betas=(0.9, 0.99), fused=True)
    saved = processes.from_main(read_checkpoint(checkpoint) if processes.is_main else None)
    if losses := restore(optimiser, saved) if saved else []:
        processes.say(f"Resuming after step {len(losses):,}.")
    else:
        for other in sorted(checkpoint.parent.glob(f"{checkpoint.name.partition('-')[0]}-*.safetensors")):
            processes.say(
                f"{other} is from other settings, or an earlier version of this method. "
                "It is kept, and this run starts anew."
            )

    def diverged(step: int) -> Diverged:
        return Diverged(step + 1, len(restore(optimiser, saved)) if saved else 0)

    steps = range(len(losses), settings.steps)
    for step in (bar := processes.bar(steps, "Training", "steps", initial=len(losses), total=settings.steps)):
        loss = _gradients(run, host, parameters, objective, objective.batch(step))
        if not (math.isfinite(loss) and torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite()):
            raise diverged(step)
        progress = (step + 0.5) / settings.steps
        optimiser.param_groups[0]["lr"] = settings.learning_rate * min(progress / WARM_UP, 1 - progress)
        optimiser.step()
        losses.append(loss)
        bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        if len(losses) % run.settings.save_every == 0 or len(losses) == settings.steps:
            with torch.no_grad(), _arithmetic(run, host):  # a checkpoint is good only if its loss is finite
                if not objective.loss(objective.batch(step)[:1]).isfinite():
                    raise diverged(step)
            saved = capture(optimiser, losses)
            if processes.is_main:
                write_checkpoint(saved, checkpoint)
                show(losses)


def _gradients(
    run: Run, host: torch.nn.Module, weights: list[torch.Tensor], objective: Loss, batch: Sequence[Any]
) -> float:
    """Put the gradients, summed over all processes, on the weights, and return the batch's loss."""
    total = torch.zeros(1 + sum(weight.numel() for weight in weights), device=run.device)
    size = min(run.settings.micro_batch, math.ceil(len(batch) / run.processes.size))
    for part in run.processes.shard(chunks(batch, size)):
        with torch.enable_grad(), _arithmetic(run, host):
            loss = objective.loss(part)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        total += torch.cat([tensor.detach().flatten() for tensor in (loss, *gradients)])
    loss, *sums = run.processes.all_reduce(total).split([1, *(weight.numel() for weight in weights)])
    for weight, gradient in zip(weights, sums, strict=True):
        weight.grad = gradient.view_as(weight)
    return loss.item()


@contextmanager
def _arithmetic(run: Run, host: torch.nn.Module) -> Iterator[None]:
    from peft.helpers import disable_input_dtype_casting

    kind = torch.device(run.device).type
    with ExitStack() as modes:
        if run.dtype == torch.bfloat16:  # the adapter's weights stay float32, but its products need not
            modes.enter_context(torch.autocast(kind, run.dtype))
            modes.enter_context(disable_input_dtype_casting(host))
        if kind == "cpu" and not run.base.large:  # on a few dozen tokens, the fused kernel's backward is slow
            modes.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield
