"""Fingerprint the layers that an adapter changes, to recognise its base model later.

This tells the base from other weights, from a quantised copy, and from the base with the adapter merged in.
An "edit" is the adapter's change to one weight, `up @ down`.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, Literal

import torch
from torch.nn.functional import pad

from ..core.batches import chunks
from .adapter_file import Adapter, Layers
from .header import LayerPrint
from .networks import encoder_of

ENOUGH = 0.75  # the least fraction of each layer's edit that must survive rounding in a merge
ROWS = 32  # sampled from each layer
TOGETHER = 4  # layers that are read at once
HALVED = torch.bfloat16, torch.float16
SKETCHED = 16  # numbers in a sketch
HELD = 0.6, 1.4  # the range of `edit_share` within which the adapter counts as merged


def weight_digests(weight: torch.Tensor) -> list[str]:
    """Digest a weight's values at each precision in which it may be loaded."""
    rounded = (weight.to(dtype) for dtype in HALVED if dtype != weight.dtype)
    return list(dict.fromkeys(map(weight_digest, (weight, *rounded))))


def weight_digest(weight: torch.Tensor) -> str:
    return hashlib.sha256(weight.detach().to("cpu", torch.float32).contiguous().numpy().data).hexdigest()[:16]


def loaded_weight(module: Any) -> torch.Tensor | None:
    """Return a linear layer's own weight, or None if it is quantised or offloaded and so cannot be read."""
    weight = (module.get_base_layer() if hasattr(module, "get_base_layer") else module).weight
    plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and not weight.is_meta
    return weight.data if plain else None


def edit_share(before: torch.Tensor, after: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> float:
    """Return the fraction of an edit that `after - before` contains, by projecting it on the edit."""
    # On the CPU, as a Mac's GPU has no float64.
    down, up = down.cpu().double(), up.cpu().double()
    size = (up.T @ up * (down @ down.T)).sum().item()  # of up @ down, squared
    down, up = (matrix.float().to(after.device) for matrix in (down, up))
    change = after.float() - before.to(after.device, torch.float32)
    return (up.T @ change * down).sum().item() / size if size > 0 else 1.0


def take_fingerprint(
    layers: Layers, read: Callable[[Sequence[str]], Mapping[str, torch.Tensor]]
) -> dict[str, LayerPrint]:
    """Return a header's `fingerprint` of the denoiser's layers, whose base weights `read` gives."""
    paths = [path for path, pair in layers.items() if not encoder_of(path) and all(m.any() for m in pair)]
    prints = {}
    for some in chunks(paths, TOGETHER):
        for path, weight in read(some).items():
            rows, along = _sample(weight, *layers[path])
            prints[path] = LayerPrint(
                digests=weight_digests(rows), along=round(along, 3), sketch=sketch(rows)
            )
    return prints


def recognise(
    adapter: Adapter, read: Callable[[str], torch.Tensor | None]
) -> Literal["base", "edited"] | None:
    """Tell whether the weights are the adapter's base, or that base with the adapter merged in.

    Return None if they are neither, or cannot be read.
    """
    same, gains = [], []
    for path, known in adapter.header.settings.fingerprint.items():
        if path not in adapter.layers or (weight := read(path)) is None:
            return None
        rows, along = _sample(weight, *adapter.layers[path])
        same.append(weight_digest(rows) in known.digests)
        gains.append(0 if same[-1] else along - known.along)
    if not same:
        return None
    return "base" if all(same) else "edited" if HELD[0] < median(gains) < HELD[1] else None


def distance_from_base(adapter: Adapter, read: Callable[[str], torch.Tensor | None]) -> float | None:
    """Estimate the weights' relative distance from the base's, or return None if that is unknown.

    Unlike `recognise`, this can tell a quantised copy of the base from another model.
    """
    found, wanted = [], []
    for path, known in adapter.header.settings.fingerprint.items():
        if len(known.sketch) != SKETCHED or path not in adapter.layers or (weight := read(path)) is None:
            return None
        found += sketch(_sample(weight, *adapter.layers[path])[0])
        wanted += known.sketch
    return sketch_distance(found, wanted) if found else None


def sketch_distance(found: Sequence[float], wanted: Sequence[float]) -> float:
    """Return the distance between two sketches, relative to the norm of `wanted`."""
    size = math.hypot(*wanted)
    return math.dist(found, wanted) / size if size and len(found) == len(wanted) else math.inf


def changed_rows(up: torch.Tensor, most: int) -> list[int]:
    """Return evenly spaced rows, among those that an edit changes."""
    changed = up.any(1).nonzero()[:, 0].tolist() or [0]
    return changed[:: -(-len(changed) // most)]


def _sample(weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Return some rows that the edit changes, and their projection on it. Merging the edit adds 1 to that."""
    rows = weight[chosen := changed_rows(up, ROWS)].to("cpu", torch.float32)
    return rows, edit_share(torch.zeros_like(rows), rows, down, up[chosen])


def random_signs(count: int) -> torch.Tensor:
    """Return values of 1 and -1 that look random, and are the same with every version of torch."""
    chances = torch.frombuffer(bytearray(hashlib.shake_128().digest(count)), dtype=torch.uint8)
    return torch.where(chances < 128, 1.0, -1.0)


def sketch(values: torch.Tensor) -> list[float]:
    """Return a count sketch: a few sums with random signs, which roughly preserve distances."""
    signed = values.cpu().flatten().double() * random_signs(values.numel())
    sums = pad(signed, (0, -len(signed) % SKETCHED)).view(-1, SKETCHED).sum(0).float()
    return [float(f"{value:.5g}") for value in sums.tolist()]
