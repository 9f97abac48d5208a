"""Compare a workflow's model and text encoder with those that an adapter was made for."""

import math
from functools import partial
from typing import Any

import torch

from ..adapters.adapter_file import Adapter
from ..adapters.family import Family
from ..adapters.fingerprint import distance_from_base, recognise
from ..adapters.text_encoders import Encoders, encoder_caveat, find_encoder_layers
from ..core.errors import GlyphsafeError
from .weights import Weights

MIN_DISTANCE = 0.01  # the relative distance below which weights are the same. bf16 is 0.2% from fp32.
NOISE_FACTOR = 2  # a model is a different one if its distance is this many times its rounding error


def base_caveat(adapter: Adapter, weights: Weights) -> str | None:
    """Return a warning unless the weights are known to be the base's. Raise if it is baked in."""
    if (found := recognise(adapter, weights.readable)) == "edited":
        raise GlyphsafeError(
            "This model has the adapter in its weights already, and would get it twice: remove this node."
        )
    if found == "base":
        return None
    made_for = f"adapter was made for {adapter.header.base}"
    if (distance := distance_from_base(adapter, weights.readable)) is None:
        return f"This {made_for}. Whether this is that model could not be checked."
    # A style LoRA does not make another base, but Build may have been given one.
    if (unpatched := distance_from_base(adapter, partial(weights.read, patched=False))) is not None:
        distance = min(distance, unpatched)
    noise = math.hypot(weights.noise(adapter.header.settings.fingerprint), adapter.header.settings.base_noise)
    if distance <= max(MIN_DISTANCE, NOISE_FACTOR * noise):
        return None
    return (
        f"Warning: this {made_for}, and this model's layers differ from those by about {distance:.0%}. "
        "It may miss words here, or harm others: build one for this model."
    )


def clip_encoders(clip: Any, family: Family) -> Encoders:
    """Return the layers of a CLIP's text encoders, with any LoRA that has been applied to them."""
    weights = Weights(clip.patcher, family, encoder=True)

    def times(part: str, path: str, vector: torch.Tensor) -> torch.Tensor:
        return weights.read_key(f"{part}.{path}.weight") @ vector

    parts = clip.patcher.model.named_children()
    return [find_encoder_layers(encoder, partial(times, name)) for name, encoder in parts]


def clip_caveat(adapter: Adapter, clip: Any) -> str | None:
    """Return a warning unless the CLIP is known to be the one that the adapter was made with."""
    if clip is None:
        unchecked = "To check that the text encoder is the adapter's own, connect the CLIP to this node."
        return unchecked if adapter.header.settings.text_encoders else None
    caveat = encoder_caveat(adapter.header, clip_encoders(clip, adapter.family))
    return caveat and f"Warning: {caveat}"
