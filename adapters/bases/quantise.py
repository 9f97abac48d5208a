"""Hold a frozen model's linear layers in 8 bits."""

import torch
from torch.nn.utils.parametrize import register_parametrization

LARGEST = 127


class _Rows(torch.nn.Module):
    """This stores a weight as integers with a scale for each row, and rebuilds it when its layer runs."""

    def forward(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return codes * scales

    def right_inverse(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = (weight.abs().amax(1, keepdim=True) / LARGEST).clamp(min=1e-30)
        return (weight.float() / scales).round_().clamp_(-LARGEST, LARGEST).to(torch.int8), scales


def quantise(model: torch.nn.Module) -> None:
    """Quantise the linear layers in place. They still look like plain ones to peft and to pipelines."""
    for layer in list(model.requires_grad_(False).modules()):
        if isinstance(layer, torch.nn.Linear):
            register_parametrization(layer, "weight", _Rows(), unsafe=True)
            layer.register_state_dict_post_hook(_list_weight)


def _list_weight(_: torch.nn.Module, state: dict[str, torch.Tensor], prefix: str, __: object) -> None:
    """Add `weight` to the state dict, because FLUX's LoRA loader looks it up there for its shape."""
    state[f"{prefix}weight"] = state[f"{prefix}parametrizations.weight.original0"]


def stored_bytes(model: torch.nn.Module, dtype: torch.dtype, quantised: bool) -> int:
    """Return the bytes that the model's weights take."""
    linear = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear)) * quantised
    return (sum(weight.numel() for weight in model.parameters()) - linear) * dtype.itemsize + linear
