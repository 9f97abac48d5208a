"""Detect that a loaded denoiser has an adapter baked into its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...core.errors import GlyphsafeError
from ..adapter_file import Adapter
from ..fingerprint import loaded_weight, recognise, weight_digest
from ..networks import encoders_of
from .record import CONFIG_KEY, record_in_file


def is_base_of(
    adapter: Adapter, pipe: Any, denoiser: Any, cure: str, originals: Mapping[str, torch.Tensor] | None = None
) -> bool:
    """Tell whether the weights match the adapter's fingerprint. Raise if they contain an adapter already.

    `originals` are used in place of the current weights of some layers.
    """
    given = originals or {}
    found = recognise(adapter, lambda path: given.get(path, loaded_weight(denoiser.get_submodule(path))))
    if found == "edited" or (found != "base" and BakedEdit(pipe, denoiser).claimed):
        raise GlyphsafeError(
            f"These weights have an adapter baked in, so this one would be applied twice: {cure}."
        )
    return found == "base"


class BakedEdit:
    """Tracks whether a denoiser's weights still contain the adapter that `glyphsafe bake` merged in."""

    def __init__(self, pipe: Any, denoiser: Any) -> None:
        self._denoiser, self._sums = denoiser, dict[str, torch.Tensor]()
        files = (path for path in sources(pipe, denoiser) if path.suffix == ".safetensors" and path.is_file())
        marks = (record.mark for record in map(record_in_file, files) if record)
        self._mark: dict[str, list[str]] = _config(denoiser).get(CONFIG_KEY) or next(marks, {})

    @property
    def claimed(self) -> bool:
        """Tell whether the denoiser's files say that it was baked."""
        return bool(self._mark)

    @property
    def holds(self) -> bool:
        """Whether the marked layers still match their digests. A layer is hashed again only if it changed."""
        if encoders_of(self._mark):
            return False  # a caller can bypass the text encoder with `prompt_embeds`, so we cannot be sure
        for path, digests in self._mark.items():
            if (weight := loaded_weight(self._denoiser.get_submodule(path))) is None or weight.itemsize < 2:
                return False
            sums = weight.sum(1, dtype=torch.float32).cpu()
            if path not in self._sums or not torch.equal(sums, self._sums[path]):
                if weight_digest(weight) not in digests:
                    return False
                self._sums[path] = sums
        return self.claimed


def _config(thing: Any) -> Any:
    config = getattr(thing, "config", None)
    return config if isinstance(config, dict) else {}


def sources(pipe: Any, denoiser: Any) -> list[Path]:
    """Return the folders or files that diffusers says the weights came from."""
    return [Path(name) for each in (denoiser, pipe) if (name := _config(each).get("_name_or_path"))]
