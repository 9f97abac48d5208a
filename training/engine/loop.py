"""The training loop of every method, on the command line and in ComfyUI."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.batches import chunks
from ...core.errors import GlyphsafeError
from .checkpoint import capture, read_checkpoint, restore, write_checkpoint
from .runtime import Runtime

logger = logging.getLogger(__name__)
# Without cuDNN's, the default on an H100: its backward pass gives NaN for FLUX and Chroma, or crashes.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WARM_UP = 0.03  # the share of the steps over which the learning rate rises. It then falls to 0.


class Loss(Protocol):
    def batch(self, step: int) -> Sequence[Any]:
        """Return a step's examples. They must depend only on the seed and `step`, so that runs can resume."""

    def loss(self, items: Sequence[Any]) -> torch.Tensor:
        """Return these examples' part of their batch's loss. The parts of a batch are added up."""


class Diverged(GlyphsafeError):
    """The loss became NaN or infinite. The parameters are back at the last checkpoint, of `saved` steps."""

    def __init__(self, step: int, saved: int) -> None:
        super().__init__(f"The loss became NaN or infinite at step {step}: lower the learning rate.")
        self.saved = saved
        self.layers: Any = None  # the LoRA at that checkpoint, if the caller can export one


@dataclass(frozen=True)
class TrainingLoop:
    runtime: Runtime
    steps: int
    learning_rate: float
    checkpoint: Path
    save_every: int
    on_save: Callable[[list[float]], None] = lambda losses: None  # gets each step's loss so far
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered for each forward pass

    def run(self, parameters: list[torch.Tensor], objective: Loss, title: str = "Training") -> None:
        """Train `parameters` in place with AdamW. It resumes from the checkpoint, if that exists."""
        processes = self.runtime.processes
        fused = parameters[0].device.type in ("cpu", "cuda", "mps")
        optimiser = torch.optim.AdamW(parameters, self.learning_rate, betas=(0.9, 0.99), fused=fused)
        saved = processes.from_main(read_checkpoint(self.checkpoint) if processes.is_main else None)
        losses = restore(optimiser, saved) if saved else []
        if losses:
            logger.info(f"Resuming after step {len(losses):,}.")

        def diverged(step: int) -> Diverged:
            return Diverged(step + 1, len(restore(optimiser, saved)) if saved else 0)

        for step in self.runtime.track(range(len(losses), self.steps), title, len(losses)):
            loss = self.backward(parameters, objective, objective.batch(step))
            if not (math.isfinite(loss) and torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite()):
                raise diverged(step)
            progress = (step + 0.5) / self.steps
            optimiser.param_groups[0]["lr"] = self.learning_rate * min(progress / WARM_UP, 1 - progress)
            optimiser.step()
            losses.append(loss)
            if len(losses) % self.save_every == 0 or len(losses) == self.steps:
                with torch.no_grad(), self.precision():  # never save parameters that give no finite loss
                    if not objective.loss(objective.batch(step)[:1]).isfinite():
                        raise diverged(step)
                saved = capture(optimiser, losses)
                if processes.is_main:
                    write_checkpoint(saved, self.checkpoint)
                    self.on_save(losses)

    def backward(self, parameters: list[torch.Tensor], objective: Loss, batch: Sequence[Any]) -> float:
        """Set each parameter's gradient, summed over micro-batches and processes, and return the loss."""
        runtime, sizes = self.runtime, [1, *(each.numel() for each in parameters)]
        total = torch.zeros(sum(sizes), device=runtime.device)
        micro_batch = min(runtime.micro_batch, math.ceil(len(batch) / runtime.processes.size))
        for part in runtime.processes.shard(chunks(batch, micro_batch)):
            with torch.enable_grad(), sdpa_kernel(ATTENTION_KERNELS), self.precision():
                loss = objective.loss(part)
                gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            total += torch.cat([tensor.detach().flatten() for tensor in (loss, *gradients)])
        loss, *sums = runtime.processes.all_reduce(total).split(sizes)
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient.view_as(parameter)
        return loss.item()
