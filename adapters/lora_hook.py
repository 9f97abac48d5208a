"""Apply a LoRA at run time with forward hooks, without merging it into the weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .adapter_file import Layers
from .networks import Networks


class LoraHook:
    """A forward hook that adds `input @ down.T @ up.T` to a linear layer's output.

    It computes in `dtype`, or else in the output's dtype.
    """

    def __init__(self, down: torch.Tensor, up: torch.Tensor, dtype: torch.dtype | None = None) -> None:
        self._exact = self._placed = down, up
        self._dtype = dtype

    def __call__(self, _: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        (down, up), place = self._placed, (output.device, self._dtype or output.dtype)
        # The matrices follow the model when it is moved, offloaded or cast.
        if (down.device, down.dtype) != place:
            down, up = self._placed = self._exact[0].to(*place), self._exact[1].to(*place)
        return (output + inputs[0].to(*place) @ down.T @ up.T).to(output.dtype)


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
