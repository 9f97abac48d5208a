"""Compare a workflow's model with the base that an adapter was made for."""

import math
from functools import partial

from ..adapters.adapter_file import Adapter
from ..adapters.fingerprint import distance_from_base, recognise
from ..core.errors import GlyphsafeError
from .weights import Weights

LEAST_APART = 0.01  # as a share of the weights' size. A file in bf16 lies 0.2% from one in fp32.
NOISES = 2  # a model is another one if it lies so many times further off than its rounding explains


def base_caveat(adapter: Adapter, weights: Weights) -> str | None:
    """Return what to say unless the weights are known to be the base's. Raise if they hold the adapter."""
    if (found := recognise(adapter, weights.readable)) == "edited":
        raise GlyphsafeError(
            "This model has the adapter in its weights already, and it would count twice: remove this node."
        )
    if found == "base":
        return None
    made_for = f"adapter was made for {adapter.header.base}"
    if (apart := distance_from_base(adapter, weights.readable)) is None:
        return f"This {made_for}. Whether this is that model could not be checked."
    # A style LoRA does not make another base, but Build may have been given one.
    if (unpatched := distance_from_base(adapter, partial(weights.read, patched=False))) is not None:
        apart = min(apart, unpatched)
    noise = math.hypot(weights.noise(adapter.header.fingerprint), adapter.header.base_noise)
    if apart <= max(LEAST_APART, NOISES * noise):
        return None
    return (
        f"Warning: this {made_for}, and this model's layers differ from those by about {apart:.0%}. "
        "It may miss words here, or harm others: build one for this model."
    )
