"""Find a ComfyUI model's family, and read its weights by diffusers' names."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import torch

from ..adapters.comfy_keys import diffusers_names, fused_rows
from ..adapters.families import FAMILIES
from ..adapters.family import Family
from ..adapters.gate_limits import rounding_steps
from ..core.errors import GlyphsafeError

NUNCHAKU = "Nunchaku"  # the prefix of its classes' names
NUNCHAKU_CURE = "load the model in fp8 or GGUF, or use Prompt Guard and Text Guard with no adapter"
WRAPPED = "diffusion_model.model."  # where Nunchaku keeps a FLUX, under diffusers' layer names
STOCK_PATCHERS = comfy.model_patcher.ModelPatcher, comfy.model_patcher.ModelPatcherDynamic


class Place(NamedTuple):
    """A layer's weight in ComfyUI. If that fuses several layers, `part` is (axis, start, length) in it."""

    key: str
    part: tuple[int, int, int] | None = None

    @property
    def module(self) -> str:
        return self.key.removesuffix(".weight")

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.narrow(*self.part) if self.part else weight


def family_of(model: Any) -> Family | None:
    """Return the model's family, by its exact class: a subclass such as Chroma Radiance has other weights."""
    kind, config = (
        type(it).__name__.removeprefix(NUNCHAKU) for it in (model.model, model.model.model_config)
    )
    known = (each for each in FAMILIES.values() if each.comfy_model == kind)
    return next((each for each in known if each.comfy_config in (None, config)), None)


def title_of(model: Any) -> str:
    return family.title if (family := family_of(model)) else type(model.model).__name__


def file_of(model: Any) -> str | None:
    """Return the name of the model's file, without its suffix. Only ComfyUI's own loaders record that."""
    arguments = model.cached_patcher_init[1] if model.cached_patcher_init else ()
    return next((Path(given).stem for given in arguments[:1] if isinstance(given, str)), None)


def is_nunchaku(model: Any) -> bool:
    return any(type(module).__name__.startswith(NUNCHAKU) for module in model.model.modules())


class Weights:
    """The weights of a MODEL or, if `encoder`, of a CLIP's patcher."""

    def __init__(self, model: Any, family: Family, encoder: bool = False) -> None:
        self._model, self.family = model, family
        keys_of = comfy.lora.model_lora_keys_clip if encoder else comfy.lora.model_lora_keys_unet
        self.key_map = keys_of(model.model, {})
        self._keys = set(model.model.state_dict())
        if family.comfy_own_keys and not encoder:
            self.key_map |= self._diffusers_keys()

    def _diffusers_keys(self) -> Iterator[tuple[str, Any]]:
        """Yield the entries that ComfyUI's key map lacks for this family, in the form of its own."""
        for name, layer in self._model.model.diffusion_model.named_modules():
            if hasattr(layer, "in_features"):
                key = f"diffusion_model.{name}.weight"
                for path in diffusers_names(self.family, name):
                    rows = fused_rows(path, layer.in_features, layer.out_features)
                    target = (key, (0, rows.start, rows.stop - rows.start)) if rows else key
                    yield f"{self.family.denoiser}.{path}", target

    def place(self, path: str) -> Place | None:
        target = self.key_map.get(self.family.keys(path)[0].rsplit(".", 2)[0], "")
        mapped = Place(target) if isinstance(target, str) else Place(*target[:2])
        return next((it for it in (mapped, Place(f"{WRAPPED}{path}.weight")) if it.key in self._keys), None)

    def module(self, path: str) -> Any:
        return self._model.model.get_submodule(self._found(path).module)

    def _found(self, path: str) -> Place:
        if not (place := self.place(path)):
            raise GlyphsafeError(
                f"This model has no layer {path}: check that it is a {self.family.title} model."
            )
        return place

    def paths(self, pattern: str) -> list[str]:
        prefix = f"{self.family.denoiser}."
        names = (name.removeprefix(prefix).replace(".processor", "") for name in self.key_map)
        return sorted({name for name in names if re.fullmatch(pattern, name) and self.place(name)})

    def shape(self, place: Place) -> list[int]:
        """Return the whole layer's outputs and inputs, which a packed weight's own shape does not tell."""
        layer = self._model.model.get_submodule(place.module)
        return [getattr(layer, name, 0) for name in ("out_features", "in_features")]

    def fits(self, path: str, shape: tuple[int, int]) -> bool:
        if not (place := self.place(path)):
            return False
        whole = self.shape(place)
        if place.part:
            axis, start, length = place.part
            whole[axis] = min(length, whole[axis] - start)
        return tuple(whole) == shape

    def precision(self, place: Place) -> torch.dtype | None:
        """Return the coarsest type that a weight is held in, or None if it is quantised in another way."""
        weight = self._raw(place.key)[0]
        if type(weight) not in (torch.Tensor, torch.nn.Parameter) or not weight.is_floating_point():
            return None
        # Under dynamic VRAM a weight keeps its file's type, and gets the model's on its way to the GPU.
        loaded = getattr(self._model.model.get_submodule(place.module), "weight_comfy_model_dtype", None)
        return max(weight.dtype, loaded or weight.dtype, key=lambda kind: torch.finfo(kind).eps)

    def takes_patch(self, place: Place) -> bool:
        """Tell whether ComfyUI's own patcher would merge an edit into the weight, in 16 bits or more."""
        kind, stock = self.precision(place), type(self._model) in STOCK_PATCHERS
        return stock and kind is not None and kind.itemsize > 1 and not place.key.startswith(WRAPPED)

    def noise(self, paths: Iterable[str]) -> float:
        """Estimate the relative rounding error of the layers' stored weights."""
        return fmean([*map(self._noise, paths)] or [0])

    def _noise(self, path: str) -> float:
        place = self._found(path)
        if kind := self.precision(place):
            weight = self.read(path, patched=False)
            return (rounding_steps(weight, kind).norm() / weight.norm()).item() / 12**0.5
        weight, (outputs, inputs) = self._raw(place.key)[0], self.shape(place)
        bits = 8 * getattr(weight, "_qdata", weight).nbytes / (outputs * inputs)
        return max(2 * 2**-bits, 0.03)  # no less than fp8's

    def readable(self, path: str) -> torch.Tensor | None:
        """Return what `read` does, or None for a weight that is packed in an unknown way."""
        place = self.place(path)
        return self.read(path) if place and _unpacks(self._raw(place.key)[0]) else None

    @torch.inference_mode()
    def read(self, path: str, kind: str = "weight", patched: bool = True) -> torch.Tensor:
        """Return a layer's weight or bias, with the model's patches or not, in float32 and in main memory."""
        place = self._found(path)
        return place.of(self.read_key(f"{place.module}.{kind}", patched))

    @torch.inference_mode()
    def read_key(self, key: str, patched: bool = True) -> torch.Tensor:
        """Return the same for a whole weight, by ComfyUI's own name for it."""
        return self._merged(key, self._model.patches.get(key, []) * patched, torch.float32).cpu()

    def bias(self, path: str) -> torch.Tensor:
        """Return a layer's bias as `read` does, or zeros if it has none."""
        place = self._found(path)
        if f"{place.module}.bias" in self._keys:
            return self.read(path, "bias")
        return place.of(torch.zeros(self.shape(place)[0]))

    def rounded(self, place: Place, patches: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a whole weight with `patches` as ComfyUI's patcher would store it, and as it should be."""
        computed = comfy.model_management.lora_compute_dtype(self._model.load_device)
        stored = self._merged(place.key, patches, computed).to(self.precision(place))
        return stored.float(), self._merged(place.key, patches, torch.float32)

    def _merged(self, key: str, patches: list[Any], dtype: torch.dtype) -> torch.Tensor:
        weight, unpack = self._raw(key)
        if not _unpacks(weight):
            raise GlyphsafeError(
                "This model's weights are packed in a way that Build cannot read: load it in fp8 or GGUF."
            )
        if _is_gguf(weight):
            weight = self._from_gguf(key, weight)
        copy = comfy.model_management.cast_to_device(weight, self._model.load_device, dtype, copy=True)
        return comfy.lora.calculate_weight(patches, unpack(copy, inplace=True) if unpack else copy, key)

    def _from_gguf(self, key: str, weight: Any) -> torch.Tensor:
        """Have its own layer unpack a weight of ComfyUI-GGUF, without the patches that it may now carry."""
        data = weight.as_subclass(torch.Tensor).to(self._model.load_device)
        bare = type(weight)(data, tensor_type=weight.tensor_type, tensor_shape=weight.shape)
        layer = self._model.model.get_submodule(key.rpartition(".")[0])
        return layer.get_weight(bare, torch.float32).as_subclass(torch.Tensor)

    def _raw(self, key: str) -> tuple[torch.Tensor, Any]:
        """Return the unpatched weight, which ComfyUI keeps as a backup while any clone is loaded.

        The weight comes with ComfyUI's function for unpacking it, if it has one.
        """
        weight, _, unpack = comfy.model_patcher.get_key_weight(self._model.model, key)
        return self._model.backup[key].weight if key in self._model.backup else weight, unpack


def _is_gguf(weight: torch.Tensor) -> bool:
    return getattr(weight, "tensor_type", None) is not None


def _unpacks(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() or _is_gguf(weight)
