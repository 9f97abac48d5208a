"""Store a frozen model's linear layers in 8 bits, with torchao, and read those that came in 4."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

FOUR_BITS = 4.5 / 8  # bytes for a weight, with its share of the scales


def quantise(model: torch.nn.Module) -> None:
    """Replace the weight of each linear layer with int8 values and a scale for each row.

    The layers keep their class, so hooks, LoRAs and gradients still work. To read such a weight, call its
    `dequantize()`.
    """
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    # peft warns that it cannot merge a LoRA into these weights, which we never ask it to do.
    warnings.filterwarnings("ignore", "TorchaoLoraLinear was instantiated without")
    quantize_(model.requires_grad_(False), Int8WeightOnlyConfig(set_inductor_config=False))


def stored_bytes(model: torch.nn.Module, dtype: torch.dtype, quantised: bool) -> int:
    """Return the bytes that the model's weights take."""
    size = FOUR_BITS if in_four_bits(model) else 1 if quantised else dtype.itemsize
    linear = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    return round(
        (sum(weight.numel() for weight in model.parameters()) - linear) * dtype.itemsize + linear * size
    )


def in_four_bits(model: Any) -> bool:
    """Tell whether the model was saved by bitsandbytes in 4 bits, as Ideogram 4's official one is."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None) or {}
    return bool((settings if isinstance(settings, Mapping) else settings.to_dict()).get("load_in_4bit"))


def unpacked(weight: torch.Tensor, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return a 4-bit weight's values. `state` has the tensors stored under its name, such as `absmax`."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    return dequantize_4bit(weight, QuantState.from_dict(dict(state), weight.device))
