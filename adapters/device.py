"""Where a model runs, and in what precision."""

import torch

from .errors import GlyphsafeError, first_line


def choose_device(name: str | None, precision: str = "auto") -> tuple[str, torch.dtype]:
    """A GPU if there is one. `precision` is a recipe's. Never float16, in which T5 overflows."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise GlyphsafeError(f"The device {name!r} cannot be used ({first_line(error)}): try cpu.") from None
    able = device.type == "cuda" and torch.cuda.is_bf16_supported()
    half = able if precision == "auto" else precision == "bf16"
    return name, torch.bfloat16 if half else torch.float32
