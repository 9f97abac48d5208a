"""Apply an adapter with ComfyUI's patcher, and check each layer, as it only logs one that it skips."""

import hashlib
from statistics import fmean
from typing import Any

import comfy.lora
import torch

from ..adapters.adapter_file import Adapter, as_bytes
from ..adapters.gate_limits import check_rounding, strength_caveat
from ..core.errors import GlyphsafeError
from .progress import tracked
from .weights import Place, Weights, family_of, title_of

ENOUGH = 0.75  # of the edit must survive rounding
_measured: dict[tuple[Any, ...], float] = {}  # 'when in doubt' runs the node again for every prompt


def apply(model: Any, adapter: Adapter, strength: float) -> tuple[Any, str]:
    """Return a patched clone and what to tell the user, or raise."""
    if family_of(model) is not adapter.family:
        raise GlyphsafeError(
            f"The adapter is for {adapter.family.title}, but this model is {title_of(model)}: "
            "use an adapter of the model's own family."
        )
    weights, layers = Weights(model, adapter.family), adapter.layers
    places = {
        path: place
        for path, (down, up) in layers.items()
        if (place := weights.place(path)) and weights.fits(path, (len(up), down.shape[1]))
    }
    if missed := [path for path in layers if path not in places]:
        raise GlyphsafeError(
            f"Only {len(places)} of {len(layers)} layers land on this model; the first that does not "
            f"is {missed[0]!r}. The adapter was trained on {adapter.header.base!r}."
        )
    bare = model.clone()
    for path, place in places.items():  # so that applying it twice does not double it
        if others := [p for p in bare.patches.pop(place.key, ()) if not _is_patch_of(p, *layers[path])]:
            bare.patches[place.key] = others
    patched = bare.clone()
    landed = patched.add_patches(comfy.lora.load_lora(adapter.tensors(), weights.key_map), strength)
    if len(landed) != len(layers):
        raise GlyphsafeError(f"ComfyUI took only {len(landed)} of {len(layers)} layers: update it.")

    outcome = f"Applied {len(landed)} of {len(layers)} layers, at strength {strength:g}."
    outcome += f" {caveat}" if (caveat := strength_caveat(adapter.header, strength)) else ""
    if all(weights.is_exact(place.key) for place in places.values()):
        return patched, outcome
    if (case := (model.patches_uuid, hashlib.sha256(as_bytes(adapter)).digest(), strength)) not in _measured:
        if (layer := adapter.family.feed_forward) and (place := places.get(layer.first)):
            patches = patched.patches[place.key]
            stored, wanted = weights.stored(place.key, patches), weights.merged(place.key, patches)
            check_rounding(adapter, layer.first, stored, wanted, "load the model in bf16 or fp16")
        _measured[case] = fmean(
            _surviving(weights, place, bare, patched, layers[path][0], strength * layers[path][1])
            for path, place in tracked(list(places.items()))
            if all(matrix.any() for matrix in layers[path])
        )
    if not (share := _measured[case]) >= ENOUGH:
        raise GlyphsafeError(
            f"Only {share:.0%} of the edit survives this model's precision, and {ENOUGH:.0%} must: "
            "load the model in bf16 or fp16, or raise the strength."
        )
    return patched, f"{outcome} {share:.0%} of the edit survives this model's precision."


def _is_patch_of(patch: tuple[Any, ...], down: torch.Tensor, up: torch.Tensor) -> bool:
    held = getattr(patch[1], "weights", (None, None))[:2]
    return all(
        isinstance(theirs, torch.Tensor) and torch.equal(theirs.to(ours), ours)
        for theirs, ours in zip(held, (up, down), strict=False)
    )


def _surviving(
    weights: Weights, place: Place, bare: Any, patched: Any, down: torch.Tensor, up: torch.Tensor
) -> float:
    """Return the share of a layer's edit that survives rounding, on the inputs that the edit responds to.

    Rounding noise on all other inputs is what any LoRA adds, and says nothing about this edit.
    """
    before, after = (
        place.of(weights.stored(place.key, m.patches.get(place.key, []))) for m in (bare, patched)
    )
    down, up = down.to(after), up.to(after)
    inputs = torch.linalg.qr(down.T).Q
    wanted = up @ (down @ inputs)
    error = ((after - before) @ inputs - wanted).norm() / wanted.norm()
    return (1 - error).nan_to_num(0).clamp(min=0).item()
