"""Load a LoRA through stock diffusers, and check that every layer of it loaded."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..core.errors import GlyphsafeError, first_line
from ..core.quiet import quiet
from .adapter_file import Adapter, read_adapter
from .families import FAMILIES
from .family import Family
from .header import Header
from .model import Model
from .networks import Networks
from .tensor_files import read_tensors

NAME = "glyphsafe"
# The keys of a plain LoRA, in the formats that other tools write.
DOWN = re.compile(r"(lora_A|lora[._]down|lora_linear_layer\.down)\.weight$")
REST = re.compile(r"(lora_B|lora[._]up|lora_linear_layer\.up)\.weight$|\.alpha$")


def check_family(header: Header, family: Family, base: str) -> None:
    if header.family != family.name:
        raise GlyphsafeError(
            f"The adapter is for {FAMILIES[header.family].title}, but {base} is {family.title}: "
            f"use an adapter trained on a {family.title} base."
        )


def apply_adapter(model: Model, path: Path) -> int:
    """Load the adapter onto the model, and return its number of layers.

    diffusers only warns about a layer that it skips, so each one is checked here.
    """
    adapter = read_adapter(path)
    find_layers(networks := model.networks(adapter.layers), adapter)
    try:
        with quiet():
            model.pipe.load_lora_weights(adapter.tensors(), adapter_name=NAME)
    except Exception as error:  # diffusers and peft raise many kinds
        raise GlyphsafeError(f"diffusers could not load {path}: {first_line(error)}") from error
    held = (layer for layer, pair in adapter.layers.items() if _holds(networks.get_submodule(layer), *pair))
    require_all(adapter.layers, list(held), adapter.header)
    return len(adapter.layers)


def apply_third_party(model: Model, path: Path, name: str = NAME) -> int:
    """Load a LoRA that another tool made, and return its number of layers. Raise unless all loaded."""
    tensors = read_tensors(path)
    if odd := [key for key in tensors if not DOWN.search(key) and not REST.search(key)]:
        # Any other change would remain when the LoRA is disabled, and be measured as part of the base.
        raise GlyphsafeError(f"{path} is not a plain LoRA: it holds the tensor {odd[0]!r}.")
    if not all(tensor.float().isfinite().all() for tensor in tensors.values()):
        raise GlyphsafeError(f"{path} is damaged: it holds values that are not finite.")
    source = {"weight_name": path.name, "use_safetensors": True}
    try:
        with quiet():
            # diffusers renames the keys, and splits a fused layer into several.
            renamed = model.pipe.lora_state_dict(path.parent, unet_config=model.denoiser.config, **source)
            model.pipe.load_lora_weights(path.parent, adapter_name=name, **source)
    except Exception as error:  # diffusers and peft raise many kinds
        raise GlyphsafeError(
            f"diffusers could not load {path} onto this {model.family.title} base: {first_line(error)}"
        ) from error
    keys = renamed[0] if isinstance(renamed, tuple) else renamed
    wanted = max(sum(bool(DOWN.search(key)) for key in listing) for listing in (tensors, keys))
    parts: list[Any] = [part for part in model.pipe.components.values() if hasattr(part, "named_parameters")]
    ups = [
        up for part in parts for key, up in part.named_parameters() if key.endswith(f"lora_B.{name}.weight")
    ]
    if len(ups) != wanted or not ups or any(up.is_meta for up in ups):
        raise GlyphsafeError(
            f"Only {len(ups)} of the {wanted} layers of {path} loaded on this {model.family.title} base."
        )
    return wanted


def find_layers(networks: Networks, adapter: Adapter) -> dict[str, Any]:
    """Return the model's module for each of the adapter's layers, or raise if one does not fit.

    If peft has wrapped a module for another LoRA, the module inside is returned.
    """
    found: dict[str, Any] = {}
    for path, pair in adapter.layers.items():
        with suppress(AttributeError):
            module = networks.get_submodule(path)
            module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
            found |= {path: module} if _fits(module, *pair) else {}
    require_all(adapter.layers, found, adapter.header)
    return found


def _fits(module: Any, down: torch.Tensor, up: torch.Tensor) -> bool:
    shape = getattr(module, "out_features", None), getattr(module, "in_features", None)
    return shape == (up.shape[0], down.shape[1])


def _holds(module: Any, down: torch.Tensor, up: torch.Tensor) -> bool:
    if NAME not in getattr(module, "lora_A", ()) or NAME not in module.active_adapters:
        return False
    pairs = (module.lora_A[NAME].weight, down), (module.lora_B[NAME].weight, up)
    return module.scaling[NAME] == 1 and all(torch.equal(held, wanted.to(held)) for held, wanted in pairs)


def require_all(paths: Collection[str], fitting: Collection[str], header: Header) -> None:
    if missed := [path for path in paths if path not in fitting]:
        raise GlyphsafeError(
            f"Only {len(fitting)} of {len(paths)} layers fit this base; the first that does not is "
            f"{missed[0]!r}. The adapter was trained on {header.base!r}: use that base."
        )
