"""Apply an adapter with ComfyUI's patcher, and check each layer, as it only logs one that it skips."""

import hashlib
from statistics import fmean
from typing import Any

import comfy.lora
import torch

from ..adapters.adapter_file import Adapter, as_bytes
from ..adapters.fingerprint import recognise
from ..adapters.gate_limits import check_rounding, strength_caveat
from ..adapters.networks import encoder_of
from ..core.errors import GlyphsafeError
from .progress import tracked
from .weights import Place, Weights, family_of, title_of

ENOUGH = 0.75  # of the edit must survive rounding
LAST_READ = -2  # the layer of CLIP that holds a gate, as CLIP Set Last Layer counts
_measured: dict[tuple[Any, ...], float] = {}  # 'when in doubt' runs the node again for every prompt
_unbaked = set[tuple[Any, ...]]()


def apply(model: Any, adapter: Adapter, strength: float, clip: Any = None) -> tuple[Any, Any, str]:
    """Return a patched clone of the model, the same of `clip` if need be, and what to tell the user."""
    if family_of(model) is not adapter.family:
        raise GlyphsafeError(
            f"The adapter is for {adapter.family.title}, but this model is {title_of(model)}: "
            "use an adapter of the model's own family."
        )
    if adapter.in_encoder and clip is None:
        raise GlyphsafeError(
            "This adapter's gate is in the text encoder: connect the CLIP to this node, "
            "and this node's CLIP to the text encoders."
        )
    if adapter.in_encoder and (clip.layer_idx or LAST_READ) < LAST_READ:
        raise GlyphsafeError(f"This CLIP stops before the gate's layer: set its last layer to {LAST_READ}.")
    count, caveat = len(adapter.layers), strength_caveat(adapter.header, strength)
    model, shares = _patched(model, adapter, strength, encoder=False)
    if adapter.in_encoder:
        clip = clip.clone()
        clip.patcher, more = _patched(clip.patcher, adapter, strength, encoder=True)
        shares += more
    said = [f"Applied {count} of {count} layers, at strength {strength:g}.", caveat]
    if adapter.in_encoder:
        said.append("It acts only on prompts that this node's CLIP encodes.")
    if shares:
        said.append(f"{min(shares):.0%} of the edit survives this model's precision.")
    return model, clip, " ".join(filter(None, said))


def _patched(model: Any, whole: Adapter, strength: float, encoder: bool) -> tuple[Any, list[float]]:
    """Patch a clone with the encoder's layers or the others. If it rounds, also return what survives."""
    layers = {path: pair for path, pair in whole.layers.items() if bool(encoder_of(path)) == encoder}
    if not layers:
        return model, []
    weights, adapter = Weights(model, whole.family, encoder), Adapter(whole.header, layers)
    places = {
        path: place
        for path, (down, up) in layers.items()
        if (place := weights.place(path)) and weights.fits(path, (len(up), down.shape[1]))
    }
    if missed := [path for path in layers if path not in places]:
        raise GlyphsafeError(
            f"Only {len(places)} of {len(layers)} layers land on this {'CLIP' if encoder else 'model'}; "
            f"the first that does not is {missed[0]!r}. The adapter was trained on {adapter.header.base!r}."
        )
    bare = model.clone()
    for path, place in places.items():  # so that applying it twice does not double it
        if others := [p for p in bare.patches.pop(place.key, ()) if not _is_patch_of(p, *layers[path])]:
            bare.patches[place.key] = others
    if not encoder:
        _refuse_baked(model, bare, adapter)
    patched = bare.clone()
    landed = patched.add_patches(comfy.lora.load_lora(adapter.tensors(), weights.key_map), strength)
    if len(landed) != len(layers):
        raise GlyphsafeError(f"ComfyUI took only {len(landed)} of {len(layers)} layers: update it.")

    if all(weights.is_exact(place.key) for place in places.values()):
        return patched, []
    if (case := (model.patches_uuid, hashlib.sha256(as_bytes(adapter)).digest(), strength)) not in _measured:
        gate = adapter.header.gate
        for path in [path for path in places if gate and path in (gate.layer, gate.second_layer)]:
            patches = patched.patches[key := places[path].key]
            stored, wanted = weights.stored(key, patches), weights.merged(key, patches)
            check_rounding(adapter, path, stored, wanted, "load the model in bf16 or fp16")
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
    return patched, [share]


def _refuse_baked(model: Any, bare: Any, adapter: Adapter) -> None:
    if (case := (model.patches_uuid, hashlib.sha256(as_bytes(adapter)).digest())) in _unbaked:
        return
    if recognise(adapter, Weights(bare, adapter.family).read) == "edited":
        raise GlyphsafeError(
            "This model has the adapter in its weights already, and it would count twice: remove this node."
        )
    _unbaked.add(case)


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
