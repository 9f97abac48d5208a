"""LoRAs on a loaded model: one that peft trains, and a finished one that is tried out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..adapters.errors import GlyphsafeError
from ..adapters.file import Layers
from ..adapters.model import Model

NAME = "student"


class Lora:
    def __init__(self, host: torch.nn.Module, paths: Sequence[str], rank: int, seed: int) -> None:
        """`host` is a denoiser, or a pipeline's text encoders."""
        from peft import LoraConfig, inject_adapter_in_model

        if not paths:
            raise GlyphsafeError("This base has none of the text layers that its family should have.")
        self.host = host.requires_grad_(False)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            inject_adapter_in_model(
                LoraConfig(r=rank, lora_alpha=rank, target_modules=list(paths)), host, NAME
            )
        self.paths = list(paths)
        self._layers: dict[str, Any] = {path: host.get_submodule(path) for path in paths}
        self.parameters = [parameter for parameter in host.parameters() if parameter.requires_grad]
        for parameter in self.parameters:
            parameter.data = parameter.data.float()  # small updates vanish in half precision

    @contextmanager
    def off(self) -> Iterator[None]:
        """Inside, the model is the base again."""
        self.enable(False)
        try:
            yield
        finally:
            self.enable(True)

    def enable(self, enabled: bool) -> None:
        for layer in self._layers.values():
            layer.enable_adapters(enabled)

    def export(self) -> Layers:
        """The scale is folded into the up matrix, because hosts disagree on how to read a stored one."""
        return {
            path: (
                layer.lora_A[NAME].weight.detach().to("cpu", copy=True),
                layer.lora_B[NAME].weight.detach().cpu() * layer.scaling[NAME],
            )
            for path, layer in self._layers.items()
        }


def scaled(layers: Layers, strength: float) -> Layers:
    return {path: (down, up * strength) for path, (down, up) in layers.items()}


@contextmanager
def applied(model: Model, layers: Layers) -> Iterator[None]:
    def add(down: torch.Tensor, up: torch.Tensor, _: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output + inputs[0] @ down.T @ up.T

    with ExitStack() as hooks:
        for path, pair in layers.items():
            matrices = (matrix.to(model.denoiser.device, model.denoiser.dtype) for matrix in pair)
            hooks.enter_context(
                model.denoiser.get_submodule(path).register_forward_hook(partial(add, *matrices))
            )
        yield
