"""A base that is one checkpoint file, as ComfyUI keeps them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .errors import GlyphsafeError, first_line
from .families import FAMILIES
from .families.family import Family
from .parts import read_weight


def identify_checkpoint(path: Path) -> tuple[Family | None, str | None]:
    """The file's family and that model's official repository, from the header alone."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type

    outline = _outline(path)
    kind = infer_diffusers_model_type(outline)
    for family in FAMILIES.values():
        if kind in family.checkpoint_kinds:
            return family, fetch_diffusers_config(outline)["pretrained_model_name_or_path"]
    return None, None


def load_checkpoint(
    path: Path, family: Family, config: str, build_donor: Callable[..., Any], dtype: torch.dtype, **given: Any
) -> Any:
    """Take the denoiser, and any encoder that may be fine-tuned, from the file; the rest from the donor."""
    keys = _outline(path)
    own = [
        name for name, prefix in family.checkpoint_parts.items() if any(k.startswith(prefix) for k in keys)
    ]
    own = [name for name in (*own, family.denoiser) if name not in given]
    donor = build_donor(dtype=dtype, **dict.fromkeys(own), **given)
    if not own:
        return donor
    borrowed = {name: part for name, part in donor.components.items() if name not in own}
    options = {"config": config, "dtype": dtype}
    if hasattr(donor, "from_single_file"):
        pipe = type(donor).from_single_file(str(path), **options, **borrowed)
    else:  # only the denoiser's own class can read a single file
        import diffusers

        kind = getattr(diffusers, donor.load_config(config)[family.denoiser][1])
        denoiser = kind.from_single_file(str(path), subfolder=family.denoiser, **options)
        (pipe := donor).register_modules(**{family.denoiser: denoiser})
    if any(weight.is_meta for name in own for weight in getattr(pipe, name).parameters()):
        raise GlyphsafeError(f"{path} lacks some of the weights that {config} describes.")
    return pipe


def read_checkpoint_weights(path: Path, denoiser: Any, keys: Sequence[str]) -> dict[str, torch.Tensor]:
    """Weights by diffusers' names. Its converter runs on shapes alone, to learn the file's names for them."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    outline = _outline(path)
    names = {id(tensor): name for name, tensor in outline.items()}
    converted = outline
    if not outline.keys() >= set(keys):
        convert = SINGLE_FILE_LOADABLE_CLASSES[type(denoiser).__name__]["checkpoint_mapping_fn"]
        converted = convert(checkpoint=dict(outline), config=dict(denoiser.config))
    if missing := [key for key in keys if id(converted.get(key)) not in names]:
        raise GlyphsafeError(f"{path} lacks the weight {missing[0]}.")
    return {key: read_weight(path, names[id(converted[key])]) for key in keys}


def _outline(path: Path) -> dict[str, torch.Tensor]:
    """The file's tensors, as shapes with no data."""
    # diffusers chooses its reader by the suffix, and its other reader unpickles.
    if path.suffix != ".safetensors":
        raise GlyphsafeError(f"{path} is not a .safetensors file, the only kind of checkpoint that is read.")
    try:
        with safe_open(path, "pt") as file:
            return {
                key: torch.empty(file.get_slice(key).get_shape(), device="meta") for key in list(file.keys())
            }
    except SafetensorError as error:
        raise GlyphsafeError(
            f"{path} is cut short or damaged ({first_line(error)}): fetch it again."
        ) from None
