"""Tell from the layers that an adapter touches whether weights are its base's, or hold its edit already."""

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

ENOUGH = 0.75  # of each layer's edit must be in its weight
ROWS = 32  # of a layer, among those that the edit changes
TOGETHER = 4  # layers that are read at once
HALVED = torch.bfloat16, torch.float16
SKETCHED = 16  # numbers for a layer
HELD = 0.6, 1.4  # the share of its edit that a layer has, if the adapter was added to it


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
    """Return how much of an edit a weight has gained, by projecting its change on the edit."""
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
    """Say whether the weights are the adapter's base, or that with its edit. None is neither, or unknown."""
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
    """Return how far the weights lie from the base's, as a share of their size, or None if that is unknown.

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
    """Return how far two sketches lie apart, as a share of the size of `wanted`."""
    size = math.hypot(*wanted)
    return math.dist(found, wanted) / size if size and len(found) == len(wanted) else math.inf


def changed_rows(up: torch.Tensor, most: int) -> list[int]:
    """Return evenly spaced rows, among those that an edit changes."""
    changed = up.any(1).nonzero()[:, 0].tolist() or [0]
    return changed[:: -(-len(changed) // most)]


def _sample(weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Return some rows that the edit changes, and their projection on it, which the edit raises by 1."""
    rows = weight[chosen := changed_rows(up, ROWS)].to("cpu", torch.float32)
    return rows, edit_share(torch.zeros_like(rows), rows, down, up[chosen])


def random_signs(count: int) -> torch.Tensor:
    """Return values of 1 and -1 that look random, and are the same with every version of torch."""
    chances = torch.frombuffer(bytearray(hashlib.shake_128().digest(count)), dtype=torch.uint8)
    return torch.where(chances < 128, 1.0, -1.0)


def sketch(values: torch.Tensor) -> list[float]:
    """Sum the values in a few groups, with random signs. That roughly keeps distances."""
    signed = values.cpu().flatten().double() * random_signs(values.numel())
    sums = pad(signed, (0, -len(signed) % SKETCHED)).view(-1, SKETCHED).sum(0).float()
    return [float(f"{value:.5g}") for value in sums.tolist()]
