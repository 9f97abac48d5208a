"""Read safetensors files, and copy one with some tensors changed, without loading a whole model."""

import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..core.errors import GlyphsafeError, first_line

LENGTH = 8  # a file starts with its header's length in this many bytes, and pads the header to a multiple


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise GlyphsafeError(
            f"{path} is truncated or is not a safetensors file ({first_line(error)}): get a new copy."
        ) from None


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def read_shapes(path: Path) -> dict[str, list[int]]:
    with _opened(path) as file:
        return {key: file.get_slice(key).get_shape() for key in list(file.keys())}


def read_tensor(path: Path, key: str) -> torch.Tensor:
    with _opened(path) as file:
        return file.get_tensor(key).clone()


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Copy all the tensors into memory, so that a later change to the file cannot reach them."""
    with _opened(path) as file:
        return {key: file.get_tensor(key).clone() for key in list(file.keys())}


def copy_changed(
    source: Path,
    copy: Path,
    keys: Collection[str],
    change: Callable[[str, torch.Tensor], torch.Tensor],
    metadata: Mapping[str, str],
) -> None:
    """Write `copy` with new metadata, and with `change` applied to each of `keys`.

    `change` must keep the tensor's shape and dtype. safetensors' own writer needs every tensor in memory, and
    a single-file checkpoint can have 40 GB of them.
    """
    with source.open("rb") as old, copy.open("xb") as new:
        header = json.loads(old.read(int.from_bytes(old.read(LENGTH), "little")))
        text = json.dumps(header | {"__metadata__": metadata}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % LENGTH)
        start = new.write(len(text).to_bytes(LENGTH, "little") + text)
        shutil.copyfileobj(old, new, 2**24)
        for key in keys:
            new.seek(start + header[key]["data_offsets"][0])
            new.write(change(key, read_tensor(source, key)).contiguous().view(torch.uint8).numpy().data)
