"""This hook applies a finished LoRA to a model's layers without changing their weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .adapter_file import Layers
from .networks import Networks


class LoraHook:
    """This forward hook adds `input @ down.T @ up.T` to a linear layer's output."""

    def __init__(self, down: torch.Tensor, up: torch.Tensor) -> None:
        self._exact = self._placed = down, up

    def __call__(self, _: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        down, up = self._placed
        # The matrices follow the model when it is moved, offloaded or cast.
        if (down.device, down.dtype) != (output.device, output.dtype):
            down, up = self._placed = self._exact[0].to(output), self._exact[1].to(output)
        return output + inputs[0].to(output) @ down.T @ up.T


def scaled(layers: Layers, strength: float) -> Layers:
    """Return the layers with `strength` folded into their up matrices."""
    return {path: (down, up * strength) for path, (down, up) in layers.items()}


@contextmanager
def hooked(model: torch.nn.Module | Networks, layers: Layers, strength: float) -> Iterator[None]:
    """Apply `layers` to `model` inside the block."""
    with ExitStack() as hooks:
        for path, matrices in scaled(layers, strength).items():
            hooks.enter_context(model.get_submodule(path).register_forward_hook(LoraHook(*matrices)))
        yield
