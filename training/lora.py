"""A trainable peft LoRA on a model's text stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..adapters.base import Model
from ..adapters.errors import GlyphsafeError
from ..adapters.file import Layers

NAME = "student"


class Lora:
    def __init__(self, model: Model, rank: int, seed: int) -> None:
        from peft import LoraConfig

        paths, denoiser = model.family.text_layers(model.pipe), model.denoiser
        if not paths:
            raise GlyphsafeError(
                f"This base has none of the text layers that {model.family.title} should have."
            )
        denoiser.requires_grad_(False)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            denoiser.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=paths), NAME)
        self._layers = {path: denoiser.get_submodule(path) for path in paths}
        self.parameters = [parameter for parameter in denoiser.parameters() if parameter.requires_grad]
        for parameter in self.parameters:
            parameter.data = parameter.data.float()  # small updates vanish in half precision

    @contextmanager
    def off(self) -> Iterator[None]:
        """Inside, the model is the base again."""
        self._enable(False)
        try:
            yield
        finally:
            self._enable(True)

    def _enable(self, enabled: bool) -> None:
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
