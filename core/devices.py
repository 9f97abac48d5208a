"""Choose where a model runs, and in what precision."""

import gc

import torch

from .errors import GlyphsafeError, first_line


def choose_device(name: str | None, precision: str = "auto") -> tuple[str, torch.dtype]:
    """Return the device, by default a GPU if there is one, and the dtype for a recipe's `precision`.

    The dtype is never float16, in which T5 overflows.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise GlyphsafeError(f"The device {name!r} cannot be used ({first_line(error)}): try cpu.") from None
    able = device.type == "cuda" and torch.cuda.is_bf16_supported()
    half = able if precision == "auto" else precision == "bf16"
    return name, torch.bfloat16 if half else torch.float32


def device_caveat(asked: str | None, device: str, dtype: torch.dtype) -> str | None:
    """Return a warning if the run is far slower than its user may expect."""
    kind = torch.device(device).type
    if kind == "cpu" and not asked:
        return "Warning: no GPU was found, so this runs on the CPU, where a real model takes hours or days."
    if kind == "cuda" and dtype == torch.bfloat16:
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                return (
                    "Warning: this GPU only emulates bfloat16, which saves memory but is many times slower."
                )
    return None


def cpu_has_bf16() -> bool:
    """Tell whether the CPU computes in bfloat16 natively, which is two or three times as fast as float32."""
    # An older torch lacks this function.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16"))


def release_memory() -> None:
    """Free the models that are no longer used, which reference cycles would otherwise keep alive."""
    gc.collect()
    torch.cuda.empty_cache()
