"""Read and write the adapter file, which docs/formats.md describes."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors.torch import save

from ..core.errors import GlyphsafeError
from ..core.files import write_bytes
from .comfy_keys import comfy_tensors
from .families import FAMILIES
from .family import Family
from .header import Header
from .networks import encoders_of
from .tensor_files import read_metadata, read_tensors

FILE_NAME = "pytorch_lora_weights.safetensors"
SHIPPED = Path(__file__).with_name("shipped")  # has a folder for each miniature, with its adapter and card
FORMAT_VERSION = 2  # for an adapter with text-encoder layers. Any other is written as version 1.
# One metadata entry holds the whole header, as safetensors writes several in a random order.
HEADER_KEY = "glyphsafe"
ENCODER_KEY = "glyphsafe_encoder"  # replaces HEADER_KEY in the files of encoder_edit.py

# For each layer's path, (down [rank, inputs], up [outputs, rank]). The weight changes by up @ down.
Layers = dict[str, tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Adapter:
    header: Header
    layers: Layers

    @property
    def family(self) -> Family:
        return FAMILIES[self.header.family]

    @property
    def in_encoder(self) -> bool:
        """Whether it has text-encoder layers, without which its other layers do nothing."""
        return bool(encoders_of(self.layers))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the matrices under the keys that stock loaders expect."""
        return comfy_tensors(self.family, self.layers) | {
            key: matrix.contiguous()
            for path, pair in self.layers.items()
            for key, matrix in zip(self.family.keys(path), pair, strict=True)
        }


def write_adapter(adapter: Adapter, path: Path) -> None:
    write_bytes(path, as_bytes(adapter))  # save_file would make it unreadable to other users


def as_bytes(adapter: Adapter) -> bytes:
    _check_values(adapter.layers, "The new adapter")
    version = FORMAT_VERSION if adapter.in_encoder else 1
    tensors = adapter.tensors()
    return save(tensors, {HEADER_KEY: dump_header(adapter.header, version, list(adapter.layers), tensors)})


def dump_header(header: Header, version: int, paths: list[str], tensors: Mapping[str, torch.Tensor]) -> str:
    """Return the JSON that `parse_header` reads."""
    fields = TypeAdapter(Header).dump_python(header)
    return json.dumps({"format_version": version, **fields, "layers": paths, "checksum": checksum(tensors)})


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """Return the SHA-256 of each tensor's name and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def verify_checksum(tensors: Mapping[str, torch.Tensor], header_text: str, path: Path) -> None:
    """Raise unless the tensors match the header's checksum, if it has one."""
    if json.loads(header_text).get("checksum", found := checksum(tensors)) != found:
        raise GlyphsafeError(f"{path} was altered: its tensors do not match its checksum. Fetch it again.")


def find_adapter(path: Path) -> Path:
    """Return the adapter's file, given that file, the folder that holds it, or a miniature's name."""
    found = path / FILE_NAME if path.is_dir() else path
    if not found.is_file() and len(path.parts) == 1 and (SHIPPED / path.name / FILE_NAME).is_file():
        return SHIPPED / path.name / FILE_NAME
    if not found.is_file():
        raise GlyphsafeError(f"{found} does not exist: `glyphsafe train` makes an adapter.")
    return found


def is_ours(path: Path) -> bool:
    """Tell whether a safetensors file has a glyphsafe adapter's header."""
    return HEADER_KEY in read_metadata(path)


def read_adapter(path: Path) -> Adapter:
    """Read an adapter file. Raise unless it holds exactly the layers that its header lists, undamaged."""
    header, paths = parse_header(metadata := read_metadata(path), path)
    tensors = read_tensors(path)
    keys = {layer: FAMILIES[header.family].keys(layer) for layer in paths}
    if missing := sorted({key for pair in keys.values() for key in pair} - tensors.keys()):
        raise GlyphsafeError(f"{path} was altered: the tensor {missing[0]!r} is missing.")
    layers = {layer: (tensors[down], tensors[up]) for layer, (down, up) in keys.items()}
    _check_values(layers, str(path))
    if odd := sorted(tensors.keys() ^ Adapter(header, layers).tensors().keys()):
        fault = "is not in its header" if odd[0] in tensors else "is missing"
        raise GlyphsafeError(f"{path} was altered: the tensor {odd[0]!r} {fault}.")
    verify_checksum(tensors, metadata[HEADER_KEY], path)
    # The fingerprint lists the layers that were not zero. This catches damage to a file with no checksum.
    for layer in header.settings.fingerprint.keys() & layers.keys():
        if not all(matrix.float().any() for matrix in layers[layer]):
            raise GlyphsafeError(f"{path} was altered: {layer!r} holds only zeros. Fetch it again.")
    return Adapter(header, layers)


def parse_header(
    metadata: dict[str, str], path: Path | str, newest: int = FORMAT_VERSION
) -> tuple[Header, list[str]]:
    """Return the header in a file's metadata, and the paths of the layers that it lists."""
    if ENCODER_KEY in metadata:
        raise GlyphsafeError(
            f"{path} changes the text encoder, which stock loaders cannot apply: "
            "it can be measured by `glyphsafe eval`, but not used or published."
        )
    if HEADER_KEY not in metadata:
        raise GlyphsafeError(f"{path} is not a glyphsafe adapter: it has no glyphsafe header.")
    try:
        fields = TypeAdapter(dict[str, Any]).validate_json(metadata[HEADER_KEY])
        version = TypeAdapter(int).validate_python(fields.get("format_version"))
        if version > newest:
            raise GlyphsafeError(f"{path} has format version {version}: upgrade glyphsafe to read it.")
        header = TypeAdapter(Header).validate_python(fields)
        paths = TypeAdapter(list[str]).validate_python(fields.get("layers"))
    except ValidationError:
        raise GlyphsafeError(f"{path} has a damaged header: fetch or train it again.") from None
    if header.family not in FAMILIES:
        raise GlyphsafeError(f"{path} is for the unknown family {header.family!r}: upgrade glyphsafe.")
    return header, paths


def _check_values(layers: Layers, subject: str) -> None:
    for path, (down, up) in layers.items():
        if down.ndim != 2 or up.ndim != 2 or up.shape[1] != down.shape[0]:
            raise GlyphsafeError(f"{subject} is damaged: the two matrices of {path!r} do not fit together.")
        if not (down.float().isfinite().all() and up.float().isfinite().all()):
            raise GlyphsafeError(f"{subject} is damaged: {path!r} holds values that are not finite.")
    if not any(down.float().any() and up.float().any() for down, up in layers.values()):
        raise GlyphsafeError(f"{subject} is untrained: it changes no weight.")
