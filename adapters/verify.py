"""Check that an adapter loads on a base model, or that a baked model still contains its adapter."""

import warnings
from pathlib import Path

import torch

from ..core.digests import digest_files
from ..core.errors import GlyphsafeError
from .adapter_file import SHIPPED, find_adapter, read_adapter
from .apply import apply_adapter, check_family
from .baking.baked import Baked, find_baked
from .baking.loaded import is_base_of
from .bases import find_base
from .text_encoders import encoder_caveat, pipeline_encoders


def verify(adapter: str | Path, base: str | Path | None = None, *, config: str | None = None) -> int:
    """Load `adapter` onto `base` and return its number of layers. Raise unless every layer loaded.

    Either argument may be a baked model, which is loaded as it is and must contain the adapter in every
    layer. A miniature's name means its shipped adapter, which needs no `base`.
    `config` completes a single-file checkpoint, as `--config` does.
    """
    if baked := find_baked(adapter):
        if base:
            baked.check_origin(find_base(base, config))
        return _verify_baked(baked, config)
    path = find_adapter(Path(adapter))
    if not (base := base or (path.parent.name if path.parent.parent == SHIPPED else None)):
        raise GlyphsafeError(f"{adapter} is not a baked model: give the base to check it on, as --base.")
    contents = read_adapter(path)
    if (baked := find_baked(base)) and baked.record.adapter == digest_files([path]):
        return _verify_baked(baked, config)
    found = find_base(base, config)
    check_family(contents.header, found.family, found.name)
    # No image is made, so half precision is enough, and a large base fits in half the memory.
    layers = apply_adapter(model := found.load(dtype=torch.bfloat16), path)
    try:
        is_base_of(contents, model.pipe, model.denoiser, "use them without an adapter")
    except GlyphsafeError as error:
        warnings.warn(str(error), stacklevel=2)
    if caveat := encoder_caveat(contents.header, pipeline_encoders(model.pipe)):
        warnings.warn(caveat, stacklevel=2)
    return layers


def _verify_baked(baked: Baked, config: str | None) -> int:
    baked.check_files(find_base(baked.source, config))
    return len(baked.record.layers)
