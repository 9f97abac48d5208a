"""Set up the training loop for a network of a diffusers pipeline, and train a LoRA with it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...adapters.adapter_file import Layers
from .loop import Diverged, Loss, TrainingLoop
from .lora import Lora
from .run import Run

logger = logging.getLogger(__name__)
OnSave = Callable[[list[float]], None]


class Objective(Loss, Protocol):
    """A method's loss, together with the LoRA that it trains."""

    lora: Lora


def fit(run: Run, objective: Objective, settings: Any, checkpoint: Path, on_save: OnSave) -> Layers:
    """Train the objective's LoRA for `settings.steps` at `settings.learning_rate`, and return its layers."""
    lora = objective.lora
    try:
        training_loop(run, lora.host, settings, checkpoint, on_save).run(lora.parameters, objective)
    except Diverged as error:
        error.layers = lora.export() if error.saved else None
        raise
    lora.enable(False)
    return lora.export()


def training_loop(run: Run, network: Any, settings: Any, checkpoint: Path, on_save: OnSave) -> TrainingLoop:
    """Return the loop for parameters that act inside `network`, with the recipe's gradient checkpointing."""
    if run.settings.checkpointing and hasattr(network, "enable_gradient_checkpointing"):
        network.enable_gradient_checkpointing()
    if not checkpoint.exists():
        for other in sorted(checkpoint.parent.glob(f"{checkpoint.name.partition('-')[0]}-*.safetensors")):
            logger.warning(
                f"{other} is from other settings, or an earlier version of this method. "
                "It is kept, and this run starts from the beginning."
            )
    schedule = settings.steps, settings.learning_rate
    precision = partial(_precision, run, network)
    return TrainingLoop(run.runtime, *schedule, checkpoint, run.settings.save_every, on_save, precision)


@contextmanager
def _precision(run: Run, network: torch.nn.Module) -> Iterator[None]:
    from peft.helpers import disable_input_dtype_casting

    kind = torch.device(run.device).type
    with ExitStack() as modes:
        if run.dtype == torch.bfloat16:  # the adapter's weights stay float32, but its products need not
            modes.enter_context(torch.autocast(kind, run.dtype))
            modes.enter_context(disable_input_dtype_casting(network))
        if kind == "cpu" and not run.base.large:  # on a few dozen tokens, the fused kernel's backward is slow
            modes.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield
