"""Read, write and apply the file of a baseline method that changes a text encoder (AURA, Safe-CLIP).

Such a file can be measured, but not published. docs/formats.md describes it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from ..core.errors import GlyphsafeError
from .adapter_file import ENCODER_KEY, HEADER_KEY, Layers, dump_header, parse_header, verify_checksum
from .apply import require_all
from .header import Header
from .lora_hook import hooked
from .tensor_files import read_metadata, read_tensors

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EncoderEdit:
    """Changes to linear layers. Each path begins with the name of the pipeline's component."""

    layers: Layers = field(default_factory=dict)
    # For each layer, the fraction [inputs] by which each of its inputs is scaled down.
    dampings: dict[str, torch.Tensor] = field(default_factory=dict)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the file's tensors. No key contains "lora", so diffusers refuses the whole file."""
        return {
            **{f"{path}.down": down.contiguous() for path, (down, _) in self.layers.items()},
            **{f"{path}.up": up.contiguous() for path, (_, up) in self.layers.items()},
            **{f"{path}.damping": damping for path, damping in self.dampings.items()},
        }

    @property
    def paths(self) -> list[str]:
        return [*self.layers, *self.dampings]


def edit_as_bytes(header: Header, edit: EncoderEdit) -> bytes:
    _check_values(edit, "The new edit")
    tensors = edit.tensors()
    return save(tensors, {ENCODER_KEY: dump_header(header, FORMAT_VERSION, edit.paths, tensors)})


def is_edit(path: Path) -> bool:
    return ENCODER_KEY in read_metadata(path)


def read_edit(path: Path) -> tuple[Header, EncoderEdit]:
    text, found = read_metadata(path)[ENCODER_KEY], read_tensors(path)
    header, paths = parse_header({HEADER_KEY: text}, path, FORMAT_VERSION)
    pairs = [p for p in paths if {f"{p}.down", f"{p}.up"} <= found.keys()]
    edit = EncoderEdit(
        {p: (found[f"{p}.down"], found[f"{p}.up"]) for p in pairs},
        {p: found[f"{p}.damping"] for p in paths if f"{p}.damping" in found},
    )
    if sorted(edit.paths) != sorted(paths) or edit.tensors().keys() != found.keys():
        raise GlyphsafeError(f"{path} was altered: its tensors are not those that its header lists.")
    _check_values(edit, str(path))
    verify_checksum(found, text, path)
    return header, edit


def check_edit_fits(pipe: Any, header: Header, edit: EncoderEdit) -> None:
    """Raise unless every layer of the edit fits the pipeline's text encoders."""
    layers = dict(text_encoders(pipe).named_modules())

    def fits(path: str) -> bool:
        if not isinstance(layer := layers.get(path), torch.nn.Linear):
            return False
        if path in edit.dampings:
            return edit.dampings[path].shape == (layer.in_features,)
        down, up = edit.layers[path]
        return down.shape[1:] == (layer.in_features,) and up.shape == (layer.out_features, len(down))

    require_all(edit.paths, list(filter(fits, edit.paths)), header)


@contextmanager
def edited(pipe: Any, edit: EncoderEdit, strength: float) -> Iterator[None]:
    """Apply the edit to the pipeline's text encoders inside the block."""

    def damp(gain: torch.Tensor, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return inputs[0] * gain.to(inputs[0])

    encoders = text_encoders(pipe)
    with ExitStack() as hooks:
        for path, damping in edit.dampings.items():
            gain = (1 - strength * damping).clamp(min=0)
            hooks.enter_context(encoders.get_submodule(path).register_forward_pre_hook(partial(damp, gain)))
        with hooked(encoders, edit.layers, strength):
            yield


def text_encoders(pipe: Any) -> torch.nn.ModuleDict:
    parts = pipe.components.items()
    return torch.nn.ModuleDict({n: part for n, part in parts if n.startswith("text_encoder") and part})


def _check_values(edit: EncoderEdit, subject: str) -> None:
    if not all(tensor.isfinite().all() for tensor in edit.tensors().values()):
        raise GlyphsafeError(f"{subject} is damaged: it holds values that are not finite.")
    if not any(tensor.any() for tensor in (*edit.dampings.values(), *(up for _, up in edit.layers.values()))):
        raise GlyphsafeError(f"{subject} is untrained: it changes no weight.")
