"""Store a frozen model's linear layers in 8 bits, with torchao."""

import warnings

import torch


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
    linear = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear)) * quantised
    return (sum(weight.numel() for weight in model.parameters()) - linear) * dtype.itemsize + linear
