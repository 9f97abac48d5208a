"""Fingerprint the text encoders that an adapter was trained with, and warn when others are loaded.

A few layers are described by their output for one fixed input, which works however their weights are stored.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .fingerprint import random_signs, sketch, sketch_distance
from .header import EncoderPrint, Header
from .networks import uncompiled

# Attention's output layer, which no gate edits. diffusers and ComfyUI give it the same name.
LAYER = re.compile(r"(?:layers\.\d+\.self_attn\.(?:o|out)_proj|block\.\d+\.layer\.0\.SelfAttention\.o)$")
DEPTHS = 0, 1 / 3, 2 / 3  # ComfyUI leaves out the last layers of some encoders
PROBE_SIZE = 2**-6  # small enough for float16
# An encoder is another one if its outputs differ by more than this share. bfloat16 moves them by 0.3%, and
# fp8 by 3%. The second limit is for an adapter that was trained with --quantise.
SAME, SAME_AS_QUANTISED = 0.015, 0.04


class EncoderLayer(NamedTuple):
    name: str  # as LAYER matches it
    shape: tuple[int, int]
    times: Callable[[torch.Tensor], torch.Tensor]  # multiplies a vector by its weight


# The layers of each text encoder, in order.
Encoders = Sequence[Sequence[EncoderLayer]]


def find_encoder_layers(
    encoder: torch.nn.Module, times: Callable[[str, torch.Tensor], torch.Tensor]
) -> list[EncoderLayer]:
    """Return the layers that can be recorded. `times` multiplies a vector by the weight at a path."""
    return [
        EncoderLayer(found[0], (module.out_features, module.in_features), partial(times, path))
        for path, module in encoder.named_modules()
        if (found := LAYER.search(path))
    ]


def pipeline_encoders(pipe: Any) -> Encoders:
    parts = (
        uncompiled(getattr(pipe, name)) for name in sorted(vars(pipe)) if name.startswith("text_encoder")
    )
    loaded = (part for part in parts if isinstance(part, torch.nn.Module))
    return [find_encoder_layers(encoder, partial(_called, encoder)) for encoder in loaded]


def record_encoders(encoders: Encoders) -> list[dict[str, Any]]:
    """Return a header's `text_encoders`."""
    chosen = (
        layers[at] for layers in encoders if layers for at in sorted({int(d * len(layers)) for d in DEPTHS})
    )
    prints = (EncoderPrint(layer=layer.name, shape=layer.shape, sketch=_sketch(layer)) for layer in chosen)
    return [each.model_dump() for each in prints if any(each.sketch)]  # the miniature's CLIPs are all zeros


def encoder_caveat(header: Header, encoders: Encoders) -> str | None:
    """Return a warning unless the encoders are the adapter's own, or its header has no record of them."""
    settings, layers = header.settings, [layer for each in encoders for layer in each]
    if not settings.text_encoders:
        return None
    unchecked = "Whether the text encoder is the one that the adapter was made with could not be checked"
    if not encoders:
        return f"{unchecked}, as none is loaded."
    try:
        apart = max(_distance(known, layers) for known in settings.text_encoders)
    except Exception:  # each library that quantises or offloads weights has errors of its own
        return f"{unchecked}, as its layers cannot be read."
    if apart <= (SAME_AS_QUANTISED if settings.quantise else SAME):
        return None
    how = f"differ by about {apart:.0%}" if apart < 1 else "are missing, or are another model's"
    return (
        f"The text encoder is not the one that the adapter was made with: its layers {how}. "
        "More words may get through: load the base's own encoder, or make an adapter with this one."
    )


def _distance(known: EncoderPrint, layers: Iterable[EncoderLayer]) -> float:
    alike = (layer for layer in layers if (layer.name, layer.shape) == (known.layer, known.shape))
    distances = (sketch_distance(_sketch(layer), known.sketch) for layer in alike)
    return min(filter(math.isfinite, distances), default=math.inf)


def _sketch(layer: EncoderLayer) -> list[float]:
    return sketch(layer.times(PROBE_SIZE * random_signs(layer.shape[1])))


@torch.no_grad()
def _called(encoder: Any, path: str, vector: torch.Tensor) -> torch.Tensor:
    """Call the layer, so that it dequantises or fetches its own weight, and cancel out its bias."""
    layer = encoder.get_submodule(path)
    device = next(layer.parameters()).device
    inputs = torch.stack([vector, -vector]).to("cpu" if device.type == "meta" else device, encoder.dtype)
    plus, minus = layer(inputs).float()
    return (plus - minus) / 2
