"""Keep weights in bfloat16, but multiply in float32, on a CPU that only emulates bfloat16.

Emulated, a matrix product is about seven times as slow. Converting one layer at a time costs little memory.
"""

from typing import Any

import torch

from ...core.devices import cpu_has_bf16


class Float32Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.weight.device.type != "cpu":
            return super().forward(input)
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(input.float(), self.weight.float(), bias).to(self.weight.dtype)


def avoid_emulated_bf16(*components: Any) -> None:
    """Change the plain linear layers of those components that are in bfloat16 on such a CPU."""
    if cpu_has_bf16():
        return
    networks = (each for each in components if isinstance(each, torch.nn.Module))
    for layer in (layer for network in networks for layer in network.modules()):
        plain = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
        if plain and layer.weight.dtype == torch.bfloat16 and layer.weight.device.type == "cpu":
            layer.__class__ = Float32Linear
