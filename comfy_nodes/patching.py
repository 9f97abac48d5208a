"""Put an adapter on a ComfyUI model: merged into the weights if it survives rounding, or else at run time."""

import hashlib
from statistics import fmean
from typing import Any, NamedTuple

import comfy.lora
import torch

from ..adapters.adapter_file import Adapter, as_bytes
from ..adapters.comfy_keys import comfy_layers, comfy_name
from ..adapters.gate_limits import check_range, check_rounding, strength_caveat
from ..adapters.lora_hook import scaled
from ..adapters.networks import encoder_of
from ..core.errors import GlyphsafeError
from .base_check import base_caveat
from .progress import tracked
from .runtime_lora import RuntimeLora, set_runtime_lora
from .weights import NUNCHAKU_CURE, Place, Weights, family_of, is_nunchaku, title_of

MIN_SURVIVING = 0.9  # the share of an edit that must survive rounding, for it to be merged
HEADER = "glyphsafe_header"  # the key, in a patched model's options, of its adapter's header
GATE_CLIP_LAYER = -2  # the layer of CLIP that holds a gate, as CLIP Set Last Layer counts
# 'when in doubt' runs the node again for every prompt, so these cache what was measured on the weights.
_shares: dict[tuple[Any, ...], float] = {}
_caveats: dict[tuple[Any, ...], str | None] = {}


class Patched(NamedTuple):
    patcher: Any
    at_run_time: bool = False
    share: float = 1.0  # of the edit, that survives in the merged weights
    caveat: str | None = None


def apply(model: Any, adapter: Adapter, strength: float, clip: Any = None) -> tuple[Any, Any, str]:
    """Return patched clones of the model and, if need be, of `clip`, and the text to show on the node."""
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
    if adapter.in_encoder and (clip.layer_idx or GATE_CLIP_LAYER) < GATE_CLIP_LAYER:
        raise GlyphsafeError(
            f"This CLIP stops before the gate's layer: set its last layer to {GATE_CLIP_LAYER}."
        )
    if not adapter.in_encoder:
        cure = "start ComfyUI with --bf16-unet or --fp32-unet, or build an adapter for the model as it is"
        check_range(adapter.header, model.model.get_dtype_inference(), cure)
    count, parts = len(adapter.layers), [_patched(model, adapter, strength, encoder=False)]
    said = [f"Applied {count} of {count} layers, at strength {strength:g}."]
    if adapter.in_encoder:
        parts.append(_patched(clip.patcher, adapter, strength, encoder=True))
        clip = clip.clone()
        clip.patcher = parts[1].patcher
        said.append("It acts only on prompts that this node's CLIP encodes.")
    if any(part.at_run_time for part in parts):
        said.append("It is applied at run time, not merged, so a saved model would lack it.")
    elif (share := min(part.share for part in parts)) < 1:
        said.append(f"{share:.0%} of the edit survives this model's precision.")
    outcome = " ".join(filter(None, (*said, strength_caveat(adapter.header, strength))))
    (patched := parts[0].patcher.clone()).model_options[HEADER] = adapter.header
    return patched, clip, "\n".join(filter(None, (outcome, parts[0].caveat)))


def _patched(model: Any, whole: Adapter, strength: float, encoder: bool) -> Patched:
    """Return a clone with the encoder's layers, or with the others."""
    layers = {path: pair for path, pair in whole.layers.items() if bool(encoder_of(path)) == encoder}
    if not layers:
        return Patched(model)
    adapter, bare = Adapter(whole.header, layers), model.clone()
    weights = Weights(bare, whole.family, encoder)
    places, name = _places(model, weights, adapter, encoder), hashlib.sha256(as_bytes(adapter)).digest()
    # Applying it twice does not double it.
    set_runtime_lora(bare, name, None, encoder)
    _remove_patches(bare, adapter, places)
    if (case := (model.patches_uuid, name)) not in _caveats:
        _caveats[case] = None if encoder else base_caveat(adapter, weights)

    if all(map(weights.takes_patch, places.values())):
        patched = bare.clone()
        # Only diffusers' keys: any copy under ComfyUI's names is for the stock loader, and would double it.
        keys = {key for path in layers for key in whole.family.keys(path)}
        tensors = {key: matrix for key, matrix in adapter.tensors().items() if key in keys}
        loaded = patched.add_patches(comfy.lora.load_lora(tensors, weights.key_map), strength)
        if len(loaded) != len(layers):  # ComfyUI only logs a layer that it skips
            raise GlyphsafeError(f"ComfyUI took only {len(loaded)} of {len(layers)} layers: update it.")
        if (case, strength) not in _shares:
            _shares[case, strength] = _share(weights, adapter, places, bare, patched, strength)
        if (share := _shares[case, strength]) >= MIN_SURVIVING:
            return Patched(patched, False, share, _caveats[case])
    set_runtime_lora(bare, name, RuntimeLora(weights, scaled(layers, strength)), encoder)
    return Patched(bare, True, caveat=_caveats[case])


def _places(model: Any, weights: Weights, adapter: Adapter, encoder: bool) -> dict[str, Place]:
    """Return each layer's place in the model, or raise if one has none."""
    layers = adapter.layers
    places = {
        path: place
        for path, (down, up) in layers.items()
        if (place := weights.place(path)) and weights.fits(path, (len(up), down.shape[1]))
    }
    if not (missed := [path for path in layers if path not in places]):
        return places
    if is_nunchaku(model):
        raise GlyphsafeError(
            f"Nunchaku's fused blocks hide {len(missed)} of this adapter's {len(layers)} layers: "
            f"{NUNCHAKU_CURE}."
        )
    raise GlyphsafeError(
        f"Only {len(places)} of {len(layers)} layers fit this {'CLIP' if encoder else 'model'}; "
        f"the first that does not is {missed[0]!r}. The adapter was trained on {adapter.header.base!r}."
    )


def _remove_patches(patcher: Any, adapter: Adapter, places: dict[str, Place]) -> None:
    """Remove the adapter's own patches, whether Apply or the stock loader added them."""
    family, before = adapter.family, _count(patcher)
    stock = comfy_layers(family, adapter.layers) if family.comfy_own_keys else {}
    for path, place in places.items():
        pairs = adapter.layers[path], stock.get(comfy_name(family, path), adapter.layers[path])
        found = patcher.patches.pop(place.key, ())
        if others := [patch for patch in found if not any(_is_patch_of(patch, *pair) for pair in pairs)]:
            patcher.patches[place.key] = others
    if _count(patcher) != before:
        patcher.add_patches({})  # which tells ComfyUI that the weights have changed


def _count(patcher: Any) -> int:
    return sum(map(len, patcher.patches.values()))


def _is_patch_of(patch: tuple[Any, ...], down: torch.Tensor, up: torch.Tensor) -> bool:
    held = getattr(patch[1], "weights", (None, None))[:2]
    return all(
        isinstance(theirs, torch.Tensor) and torch.equal(theirs.to(ours), ours)
        for theirs, ours in zip(held, (up, down), strict=False)
    )


def _share(
    weights: Weights, adapter: Adapter, places: dict[str, Place], bare: Any, patched: Any, strength: float
) -> float:
    """Return the share of the edit that survives rounding, or 0 if that moves a gate's threshold too far.

    It is measured on the inputs that the edit responds to, as any LoRA adds rounding noise on the others.
    """
    if all(weights.precision(place) == torch.float32 for place in places.values()):
        return 1
    shares = []
    for path, place in tracked(list(places.items())):
        if not all(matrix.any() for matrix in adapter.layers[path]):
            continue
        before = weights.rounded(place, bare.patches.get(place.key, []))[0]
        after, exact = weights.rounded(place, patched.patches[place.key])
        try:
            check_rounding(adapter, path, place.of(after), place.of(exact), "")
        except GlyphsafeError:
            return 0
        down, up = (matrix.to(after) for matrix in adapter.layers[path])
        inputs = torch.linalg.qr(down.T.cpu()).Q.to(down)
        wanted = strength * up @ (down @ inputs)
        error = (place.of(after - before) @ inputs - wanted).norm() / wanted.norm()
        shares.append((1 - error).nan_to_num(0).clamp(min=0).item())
    return fmean(shares or [1])
