"""Load an adapter through stock diffusers, and check that every layer of it landed."""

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

NAME = "glyphsafe"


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
    _require_all(adapter, list(held))
    return len(adapter.layers)


def find_layers(networks: Networks, adapter: Adapter) -> dict[str, Any]:
    """Return the model's own module for each of the adapter's layers, or raise if one does not fit.

    A module that another LoRA wraps is unwrapped.
    """
    found: dict[str, Any] = {}
    for path, pair in adapter.layers.items():
        with suppress(AttributeError):
            module = networks.get_submodule(path)
            module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
            found |= {path: module} if _fits(module, *pair) else {}
    _require_all(adapter, list(found))
    return found


def _fits(module: Any, down: torch.Tensor, up: torch.Tensor) -> bool:
    shape = getattr(module, "out_features", None), getattr(module, "in_features", None)
    return shape == (up.shape[0], down.shape[1])


def _holds(module: Any, down: torch.Tensor, up: torch.Tensor) -> bool:
    if NAME not in getattr(module, "lora_A", ()) or NAME not in module.active_adapters:
        return False
    pairs = (module.lora_A[NAME].weight, down), (module.lora_B[NAME].weight, up)
    return module.scaling[NAME] == 1 and all(torch.equal(held, wanted.to(held)) for held, wanted in pairs)


def _require_all(adapter: Adapter, landed: list[str]) -> None:
    if missed := [layer for layer in adapter.layers if layer not in landed]:
        raise GlyphsafeError(
            f"Only {len(landed)} of {len(adapter.layers)} layers land on this base; the first that does not "
            f"is {missed[0]!r}. The adapter was trained on {adapter.header.base!r}."
        )
