"""A `Lora` is the trainable LoRA that peft puts on a loaded model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ...adapters.adapter_file import Layers
from ...core.errors import GlyphsafeError

NAME = "student"


class Lora:
    def __init__(self, host: torch.nn.Module, paths: Sequence[str], rank: int, seed: int) -> None:
        """Freeze `host`, which is a denoiser or a pipeline's text encoders, and add a LoRA at `paths`."""
        from peft import LoraConfig, inject_adapter_in_model

        if not paths:
            raise GlyphsafeError(
                "This base has none of the text layers that its family should have: check --base."
            )
        self.host = host.requires_grad_(False)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            inject_adapter_in_model(
                LoraConfig(r=rank, lora_alpha=rank, target_modules=list(paths)), host, NAME
            )
        self.paths = list(paths)
        self._layers: dict[str, Any] = {path: host.get_submodule(path) for path in paths}
        self.parameters: list[torch.Tensor] = [
            parameter for parameter in host.parameters() if parameter.requires_grad
        ]
        for parameter in self.parameters:
            parameter.data = parameter.data.float()  # small updates vanish in half precision

    @contextmanager
    def off(self) -> Iterator[None]:
        """Switch the LoRA off inside the block, so that the model is the base again."""
        self.enable(False)
        try:
            yield
        finally:
            self.enable(True)

    def enable(self, enabled: bool) -> None:
        for layer in self._layers.values():
            layer.enable_adapters(enabled)

    def export(self) -> Layers:
        """Return the layers with the scale folded into `up`, as loaders disagree on a stored scale."""
        return {
            path: (
                layer.lora_A[NAME].weight.detach().to("cpu", copy=True),
                layer.lora_B[NAME].weight.detach().cpu() * layer.scaling[NAME],
            )
            for path, layer in self._layers.items()
        }
