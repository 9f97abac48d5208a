"""Check a strength or a precision against those at which a gate's header says that it works."""

import torch

from ..core.errors import GlyphsafeError
from .adapter_file import Adapter
from .header import Header

STEADY = 0.8, 1.2  # the strengths, besides 1, at which training checks a gate
MARGIN = 1.25  # rounding is random, so its error varies a little from the one that training measured


def strength_caveat(header: Header, strength: float | None = None) -> str | None:
    """Return a warning about using a gate at `strength`, or about any strength but 1 if that is None."""
    if not header.gate or strength == 1:
        return None
    steady, span = header.tuning.steady, "from {} to {}".format(*STEADY)
    if steady is None:
        return "This adapter is made for strength 1, and was not checked on images at any other."
    if not steady:
        return f"Use this adapter only at strength 1: it did not work reliably {span}."
    if strength is None or not STEADY[0] <= strength <= STEADY[1]:
        return f"This adapter worked at strengths {span}. Others are unchecked."
    return None


def overflows(header: Header, dtype: torch.dtype) -> bool:
    """Tell whether a gate's activations are too large for `dtype`, unless it was checked in that dtype."""
    gate = header.gate
    return dtype == torch.float16 and gate is not None and exceeds_float16(gate.peak, gate.checked_in)


def exceeds_float16(peak: float, checked_in: str | None) -> bool:
    return peak > torch.finfo(torch.float16).max and checked_in != "float16"


def check_range(header: Header, dtype: torch.dtype, cure: str) -> None:
    """Raise if the model computes in a dtype that cannot hold the gate's activations."""
    if overflows(header, dtype) and header.gate:
        raise GlyphsafeError(
            f"This gate's activations reach {header.gate.peak:.3g}, which float16 cannot hold: {cure}."
        )


def rounding_steps(weights: torch.Tensor, kind: torch.dtype) -> torch.Tensor:
    """Return, for each weight, the gap between the two values of that type that lie on either side of it."""
    limits = torch.finfo(kind)
    return 2 ** weights.abs().clamp(min=limits.tiny).log2().floor() * limits.eps


def row_error(stored: torch.Tensor, wanted: torch.Tensor) -> float:
    """Return the relative error that rounding caused in a classifier's weights."""
    return ((stored.float() - wanted.float()).norm() / wanted.float().norm()).item()


def check_rounding(
    adapter: Adapter, path: str, stored: torch.Tensor, wanted: torch.Tensor, cure: str
) -> None:
    """Raise if rounding a gate's classifier layer causes more error than training showed it to tolerate.

    `stored` is the layer's weight with the adapter merged in, and `wanted` is the same before rounding.
    """
    if not (gate := adapter.header.gate) or path not in (gate.layer, gate.second_layer):
        return
    first, held = path == gate.layer, [each for each in gate.precisions.values() if each.holds]
    tolerated = max((each.error if first else each.second_error for each in held), default=0)
    part = "classifier" if first else "second threshold"
    rows = adapter.layers[path][1].any(1).to(stored.device)
    if not (error := row_error(stored[rows], wanted[rows])) <= max(MARGIN * tolerated, 1e-5):
        raise GlyphsafeError(
            f"Rounding to this precision changes the gate's {part} by {error:.1%}, "
            f"but it is only known to tolerate {tolerated:.1%}: {cure}."
        )
