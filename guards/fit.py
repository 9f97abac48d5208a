"""Check, before anything changes, that an adapter suits a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch

from ..adapters.adapter_file import Adapter
from ..adapters.apply import check_family, find_layers
from ..adapters.baking.loaded import is_base_of
from ..adapters.families import SUPPORTED
from ..adapters.family import Family
from ..adapters.gate_limits import strength_caveat
from ..adapters.networks import Networks
from ..adapters.text_encoders import encoder_caveat, pipeline_encoders
from ..core.errors import GlyphsafeError
from ..detector.policy import Policy
from .caveats import policy_caveat
from .origin import from_own_files


def check_fit(pipe: Any, family: Family | None, denoiser: Any, adapter: Adapter) -> None:
    if not family:
        raise GlyphsafeError(
            f"Adapters are for {SUPPORTED}, and not for a {type(pipe).__name__}: give None, and the guards."
        )
    if not adapter.family.owns(pipe):  # two families can share a LoRA loader
        check_family(adapter.header, family, "this pipeline")
    find_layers(networks := Networks(denoiser, pipe, adapter.layers), adapter)
    _refuse_double(networks, adapter)


def caveats_of(
    pipe: Any, denoiser: Any, adapter: Adapter, policy: Policy | None, originals: Mapping[str, torch.Tensor]
) -> list[str]:
    """Return what to warn of, and raise if the weights hold an adapter already.

    `originals` are the weights under an earlier protection's fused edit, which is about to be taken out.
    """
    header = adapter.header
    own = is_base_of(adapter, pipe, denoiser, "give None as the adapter", originals)
    unknown_base = (
        f"The adapter was trained on {header.base!r} at {header.revision[:19]}, and these weights are not "
        "known to be those. Its effect here is unmeasured: run `glyphsafe eval`."
    )
    caveats = (
        None if own or from_own_files(pipe, denoiser, header) else unknown_base,
        policy_caveat(header, policy),
        encoder_caveat(header, pipeline_encoders(pipe)),
        strength_caveat(header) if header.tuning.steady is False else None,
    )
    return list(filter(None, caveats))


def _refuse_double(networks: Networks, adapter: Adapter) -> None:
    path, (down, _) = next(iter(adapter.layers.items()))
    for name, layer in getattr(networks.get_submodule(path), "lora_A", {}).items():
        if not layer.weight.is_meta and torch.equal(layer.weight, down.to(layer.weight)):
            raise GlyphsafeError(
                f"The adapter is loaded already, as the LoRA {name!r}, and would count twice: "
                f"call pipe.delete_adapters({name!r}) first."
            )
