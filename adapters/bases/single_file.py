"""Base models that are a single checkpoint file, as ComfyUI keeps them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from ...core.batches import chunks
from ...core.errors import GlyphsafeError
from ..families import FAMILIES, SUPPORTED
from ..family import Family
from ..networks import encoder_of, set_components
from ..tensor_files import read_shapes, read_tensor
from .base import Base
from .locate import find_pretrained
from .pretrained import Pretrained, class_of

TOGETHER = 8  # layers that go through the converter at once


@dataclass(frozen=True, kw_only=True)
class SingleFile(Base):
    path: Path
    config: Pretrained  # supplies the configuration, and the components that the file lacks

    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        """Take the denoiser, and any encoder that may be fine-tuned, from the file."""
        family, keys, source = self.family, _meta_tensors(self.path), self.config.source
        held = [
            name for name, start in family.checkpoint_parts.items() if any(k.startswith(start) for k in keys)
        ]
        own = [name for name in (*held, family.denoiser) if name not in given]
        pipe = self.config.build_pipeline(dtype, **dict.fromkeys(own), **given)
        if not own:
            return pipe
        options = {"config": source, "dtype": dtype}
        if hasattr(pipe, "from_single_file"):
            borrowed = {name: part for name, part in pipe.components.items() if name not in own}
            pipe = type(pipe).from_single_file(str(self.path), **options, **borrowed)
        else:  # only the denoiser's own class can read a single file
            denoiser = class_of(self.index[family.denoiser]).from_single_file(
                _bare(load_file(self.path)), subfolder=family.denoiser, **options
            )
            set_components(pipe, **{family.denoiser: denoiser})
        if any(weight.is_meta for name in own for weight in getattr(pipe, name).parameters()):
            raise GlyphsafeError(f"{self.path} lacks some of the weights that {source} describes.")
        return pipe

    def build_meta_components(self) -> dict[str, Any]:
        return self.config.build_meta_components()

    def read_weights(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        """Read some weights without converting the whole file to diffusers' layout.

        The converter is first run on meta tensors, to learn which of the file's tensors `keys` are made from.
        """
        tensors = _meta_tensors(self.path)
        names = set().union(*self._origins(tensors, keys).values())
        read = {name: read_tensor(self.path, name) for name in names}
        refuse_scaled(self.path, read.values())
        found = self._converted(tensors | read, keys)
        return {key: found[key] for key in keys}

    def places(self, paths: Sequence[str]) -> dict[str, dict[str, torch.Tensor]]:
        """Map each of the file's tensors that holds any of these layers to each layer's row numbers in it.

        A file may fuse several layers in one tensor. diffusers' converter is run on a tensor of row numbers,
        which it splits as it would the weight.
        """
        tensors, places = _meta_tensors(self.path), dict[str, dict[str, torch.Tensor]]()
        keys = [f"{path}.weight" for path in paths if not encoder_of(path)]
        origins = self._origins(tensors, keys)
        for some in chunks(keys, TOGETHER):
            numbered = {name: _row_numbers(tensors[name]) for key in some for name in origins[key]}
            found = self._converted(tensors | numbered, some)
            for key in some:
                name, *others = origins[key]
                if others or found[key].shape[1:] != tensors[name].shape[1:] or tensors[name].ndim != 2:
                    raise GlyphsafeError(f"{self.path} does not store {key} as rows of one tensor.")
                places.setdefault(name, {})[key.removesuffix(".weight")] = found[key][:, 0].long()
        for path in filter(encoder_of, paths):
            if (name := self.family.checkpoint_key(path)) not in tensors:
                raise GlyphsafeError(
                    f"This adapter's gate is in the text encoder, which {self.path} does not hold: "
                    "give a whole checkpoint."
                )
            places[name] = {path: torch.arange(len(tensors[name]))}
        return places

    def _origins(self, tensors: dict[str, torch.Tensor], keys: Sequence[str]) -> dict[str, set[str]]:
        """Return the names of the file's tensors that each key is made from."""
        with _Origins(tensors) as origins:
            shapes = self._converted(tensors, keys)
        if missing := [key for key in keys if key not in shapes]:
            raise GlyphsafeError(f"{self.path} lacks the weight {missing[0]}.")
        return {key: origins.of(shapes[key]) for key in keys}

    def _converted(self, tensors: dict[str, torch.Tensor], keys: Sequence[str]) -> dict[str, torch.Tensor]:
        from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

        if (bare := _bare(tensors)).keys() >= set(keys):
            return bare
        convert = SINGLE_FILE_LOADABLE_CLASSES[type(self.denoiser).__name__]["checkpoint_mapping_fn"]
        # A U-Net's converter finds its weights by the prefix. Lumina 2's fails on it.
        return convert(
            checkpoint=dict(tensors) if self.family.denoiser == "unet" else bare,
            config=dict(self.denoiser.config),
        )


class _Origins(TorchFunctionMode):
    """Tracks named tensors through the torch functions that split, join or reorder them."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {tensor: {name} for name, tensor in tensors.items()}

    def of(self, *values: Any) -> set[str]:
        """Return the names of the tensors that `values`, or the lists among them, were made from."""
        return {name for tensor in _tensors_in(values) for name in self._names.get(tensor, ())}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self._names |= dict.fromkeys(_tensors_in([result]), self.of(*args))
        return result


def refuse_scaled(path: Path, weights: Iterable[torch.Tensor]) -> None:
    """Raise if any of these weights is stored in 8 bits with a separate scale, which we do not apply."""
    if any(weight.dtype.itemsize == 1 for weight in weights) and any(
        "scale" in name and "weight" in name for name in _meta_tensors(path)
    ):
        raise GlyphsafeError(f"{path} holds scaled 8-bit weights: give the bf16 file.")


def _row_numbers(tensor: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(len(tensor), dtype=torch.int32)
    return rows.view(-1, *[1] * (tensor.ndim - 1)).expand(tensor.shape)


def _tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def find_checkpoint(path: Path, config: str | None) -> SingleFile:
    """Pair the file with `config` or, by default, with its model's official repository."""
    family, official = identify_checkpoint(path)
    if not (source := config or official):
        raise GlyphsafeError(
            f"{path} is not a standard checkpoint of {SUPPORTED}: if it is a variant of one, "
            "give a matching Hub id or diffusers folder as --config."
        )
    try:
        rest = find_pretrained(source)
    except GlyphsafeError as error:
        raise GlyphsafeError(
            f"{path.name} needs the rest of a pipeline (see --config), but {error}"
        ) from None
    if family and family is not rest.family:
        raise GlyphsafeError(f"{path} is {family.title}, but --config {source} is {rest.family.title}.")
    return SingleFile(
        name=path.name,
        family=rest.family,
        path=path,
        config=rest,
        weights=(path,),
        others=(rest.commit or "", *rest.weights, *rest.others),
        sampling=rest.sampling,
        marks=frozenset(rest.family.checkpoint_marks).intersection(_meta_tensors(path)),
        index={**rest.index, "_name_or_path": rest.name},
    )


def identify_checkpoint(path: Path) -> tuple[Family | None, str | None]:
    """Return the file's family and its model's official repository, judged by its keys and shapes."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type

    tensors = _meta_tensors(path)
    kind = infer_diffusers_model_type(tensors)
    for family in FAMILIES.values():
        if kind in family.checkpoint_kinds:
            return family, fetch_diffusers_config(tensors)["pretrained_model_name_or_path"]
    return None, None


def _bare(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Drop the prefix that ComfyUI saves a denoiser under, which not all of diffusers' converters expect."""
    return {key.removeprefix("model.diffusion_model."): tensor for key, tensor in tensors.items()}


def _meta_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return the file's tensors as shapes with no data."""
    # diffusers chooses its reader by the suffix, and its other reader unpickles.
    if path.suffix != ".safetensors":
        raise GlyphsafeError(f"{path} is not a .safetensors file, the only kind of checkpoint that is read.")
    return {key: torch.empty(shape, device="meta") for key, shape in read_shapes(path).items()}
