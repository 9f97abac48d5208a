"""Find the denoiser of a diffusers pipeline, whether or not its family is known."""

from typing import Any

import torch

from ..adapters.families import FAMILIES
from ..adapters.family import Family
from ..adapters.networks import uncompiled
from ..core.errors import GlyphsafeError

DENOISERS = ("transformer", "unet", "decoder", "prior")  # the names that diffusers' pipelines give it


def find_denoiser(pipe: Any) -> tuple[Family | None, Any]:
    """Return the pipeline's family, if that is known, and its denoiser, if it has one."""
    for family in FAMILIES.values():
        if family.owns(pipe) and (denoiser := family.denoiser_of(pipe)) is not None:
            return family, uncompiled(denoiser)
    if not any(kind.__name__ == "DiffusionPipeline" for kind in type(pipe).__mro__):
        return None, None
    parts = (getattr(pipe, name, None) for name in DENOISERS)
    return None, next((uncompiled(part) for part in parts if isinstance(part, torch.nn.Module)), None)


def require_denoiser(pipe: Any) -> tuple[Family | None, Any]:
    family, denoiser = find_denoiser(pipe)
    if denoiser is None:
        raise GlyphsafeError(
            f"This {type(pipe).__name__} is not a diffusers pipeline with a denoiser: "
            "glyphsafe.guard takes any function from a prompt to images."
        )
    return family, denoiser
