"""Write an adapter's layers a second time, under ComfyUI's own names.

For some families, no key is understood by both diffusers and ComfyUI. Each skips the other's keys, so one
file can hold both. ComfyUI fuses an attention layer's three projections, so their LoRAs are fused too.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch

from .family import Family

Pair = tuple[torch.Tensor, torch.Tensor]
PROJECTIONS = "to_q", "to_k", "to_v"


def comfy_name(family: Family, path: str) -> str:
    """Return the path in ComfyUI of one of the denoiser's modules."""
    for ours, theirs in family.comfy_names.items():
        path = path.replace(ours, theirs)
    return path


def diffusers_names(family: Family, name: str) -> list[str]:
    """Return every path that `comfy_name` turns into `name`. A fused layer has one for each part."""
    paths = {name}
    for ours, theirs in family.comfy_names.items():
        paths |= {path.replace(theirs, ours) for path in paths}
    return sorted(path for path in paths if comfy_name(family, path) == name)


def fused_rows(path: str, inputs: int, outputs: int) -> slice | None:
    """Return a projection's rows in the fused layer of this shape, or None for any other layer."""
    if (name := path.rpartition(".")[2]) not in PROJECTIONS:
        return None
    edges = 0, inputs, (inputs + outputs) // 2, outputs  # the keys and values may have fewer heads
    return slice(*edges[PROJECTIONS.index(name) :][:2])


def comfy_layers(family: Family, layers: Mapping[str, Pair]) -> dict[str, Pair]:
    """Return the layers by ComfyUI's names."""
    groups = defaultdict[str, dict[str, Pair]](dict)
    for path, pair in layers.items():
        groups[comfy_name(family, path)][path] = pair
    return {name: _fused(group) for name, group in groups.items()}


def comfy_tensors(family: Family, layers: Mapping[str, Pair]) -> dict[str, torch.Tensor]:
    """Return the file's further tensors, which most families do not need."""
    return {
        f"lora_unet_{name.replace('.', '_')}.lora_{side}.weight": matrix.clone().contiguous()
        for name, pair in (comfy_layers(family, layers) if family.comfy_own_keys else {}).items()
        for side, matrix in zip(("down", "up"), pair, strict=True)
    }


def _fused(group: Mapping[str, Pair]) -> Pair:
    """No method edits the queries alone, so the keys or the values give the fused layer's shape."""
    path = max(group, key=lambda path: not path.endswith("to_q"))
    down, up = group[path]
    if not path.endswith(PROJECTIONS):
        return down, up
    shape, ups = (down.shape[1], down.shape[1] + 2 * len(up)), []
    for path, (_, up) in group.items():
        ups.append(up.new_zeros(shape[1], up.shape[1]))
        ups[-1][fused_rows(path, *shape)] = up
    return torch.cat([down for down, _ in group.values()]), torch.cat(ups, 1)
