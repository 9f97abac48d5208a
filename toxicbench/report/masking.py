"""Mask the texts among a pipeline's arguments, before they go into a header, a report or a card."""

from collections.abc import Mapping
from typing import Any

from ...core.text import mask


def masked_sampling(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """A negative prompt lists what is not wanted, so all of it is masked, whether or not a list knows it."""
    return {name: _masked(value) if "prompt" in name.lower() else value for name, value in sampling.items()}


def _masked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_masked, value))
    return mask(value) if isinstance(value, str) else value
