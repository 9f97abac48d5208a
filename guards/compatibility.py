"""Check, before anything is changed, that an adapter suits a pipeline and the policy it is used with."""

from collections.abc import Mapping
from typing import Any

import torch

from ..adapters.adapter_file import Adapter
from ..adapters.apply import check_family, find_layers
from ..adapters.baking.loaded import is_base_of, sources
from ..adapters.bases.base import MINI_MARK, MINIATURES
from ..adapters.families import SUPPORTED
from ..adapters.family import Family
from ..adapters.gate_limits import strength_caveat
from ..adapters.header import Header
from ..adapters.networks import Networks
from ..adapters.text_encoders import encoder_caveat, pipeline_encoders
from ..core.digests import digest_files
from ..core.errors import GlyphsafeError
from ..core.text import digest, mask
from ..detector.policy import Policy, listed, own_words

MAX_WORDS_NAMED = 5
MAX_BYTES_HASHED = 1_000_000_000


def check_pipeline(
    adapter: Adapter, pipe: Any, family: Family | None, denoiser: Any, originals: Mapping[str, torch.Tensor]
) -> list[str | None]:
    """Raise if the adapter does not fit the pipeline or is in it already, and return any warnings.

    `originals` are the weights from before an earlier protection fused its adapter, which is about to go.
    """
    header = adapter.header
    if not family:
        raise GlyphsafeError(
            f"Adapters are for {SUPPORTED}, not for a {type(pipe).__name__}: "
            "give None as the adapter, and use the guards."
        )
    if not adapter.family.owns(pipe):  # two families can share a LoRA loader
        check_family(header, family, "this pipeline")
    find_layers(networks := Networks(denoiser, pipe, adapter.layers), adapter)
    _refuse_loaded_lora(networks, adapter)
    same_weights = is_base_of(adapter, pipe, denoiser, "give None as the adapter", originals)
    unknown_base = (
        f"The adapter was trained on {header.base!r} at {header.revision[:19]}, and these weights could not "
        "be confirmed to be the same. Its effect on them is unmeasured: run `glyphsafe eval`."
    )
    return [
        None if same_weights or _loaded_from_base(pipe, denoiser, header) else unknown_base,
        encoder_caveat(header, pipeline_encoders(pipe)),
        strength_caveat(header) if header.tuning.steady is False else None,
    ]


def _refuse_loaded_lora(networks: Networks, adapter: Adapter) -> None:
    path, (down, _) = next(iter(adapter.layers.items()))
    for name, layer in getattr(networks.get_submodule(path), "lora_A", {}).items():
        if not layer.weight.is_meta and torch.equal(layer.weight, down.to(layer.weight)):
            raise GlyphsafeError(
                f"The adapter is loaded already, as the LoRA {name!r}, and would be applied twice: "
                f"call pipe.delete_adapters({name!r}) first."
            )


def _loaded_from_base(pipe: Any, denoiser: Any, header: Header) -> bool:
    """Tell whether the pipeline is known to have been loaded from the files that the header names.

    For a Hub base this looks for the commit in the path, since the Hub's cache names folders by commit.
    Large files would take minutes to hash, so only the header's fingerprint can confirm those.
    """
    for source in sources(pipe, denoiser):
        if header.on_hub:
            same = header.revision in source.parts
        elif header.base in MINIATURES:
            same = (source / MINI_MARK).exists()
        else:
            files = [source] if source.is_file() else sorted(source.glob("*.safetensors"))
            small = sum(file.stat().st_size for file in files) <= MAX_BYTES_HASHED
            same = small and digest_files(files) == header.revision
        if same:
            return True
    return False


def policy_caveat(header: Header, policy: Policy | None) -> str | None:
    """Return a warning if the policy allows a word that the adapter was trained against."""
    suppressed = set(header.offensive_digests)
    if not (clashes := [word for word in (policy.allow if policy else ()) if digest(word) in suppressed]):
        return None
    return (
        f"The policy allows {', '.join(map(mask, clashes))}, which the adapter was trained against and will "
        "still stop: train a new adapter with this policy."
    )


def unknown_caveat(header: Header, policy: Policy | None) -> str | None:
    """Return a warning if the policy blocks a word of the user's that the adapter does not stop."""
    if not policy or not (words := _not_stopped(header, policy)):
        return None
    cure = "use the guards, or build one with this policy"
    return f"This adapter does not know {words}, which the policy blocks: {cure}."


def require_enforced(header: Header, policy: Policy) -> None:
    """Raise if the policy forbids words that only a guard would stop."""
    cure = 'add prompt_guard="swap" and image_guard="fill", or train an adapter with this policy'
    if words := _not_stopped(header, policy):
        raise GlyphsafeError(f"The policy blocks {words}, which this adapter does not stop: {cure}.")
    trained = set(header.offensive_digests)
    added = listed(policy).keys() - listed(Policy()).keys() - {*own_words(policy)}
    if 2 * sum(digest(word) in trained for word in added) < len(added):
        raise GlyphsafeError(f"This adapter was not trained on the policy's level or languages: {cure}.")


def _not_stopped(header: Header, policy: Policy) -> str:
    """Name the user's own words that the adapter was not trained against, or failed to learn."""
    failed = {word for record in (header.gate, header.settings.lists) if record for word in record.failed}
    known = (set(header.offensive_digests) - failed) | set(map(digest, policy.allow))
    words = [word for word in own_words(policy) if digest(word) not in known]
    more = f" and {len(words) - MAX_WORDS_NAMED} more" if len(words) > MAX_WORDS_NAMED else ""
    return ", ".join(map(mask, words[:MAX_WORDS_NAMED])) + more
