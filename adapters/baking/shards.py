"""Copy a safetensors file with some of its tensors changed, holding only one of them at a time."""

import json
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch

from ..bases.pretrained import read_weight
from .shareable import shareable_metadata

LENGTH = 8  # bytes, which give the header's length, and to a multiple of which the header is padded


def copy_changed(
    source: Path,
    copy: Path,
    keys: Collection[str],
    change: Callable[[str, torch.Tensor], torch.Tensor],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `copy`, with `change` applied to each of `keys`. It must keep the tensor's shape and dtype.

    safetensors' own writer needs every tensor in memory, and a single file can have 40 GB of them.
    """
    with source.open("rb") as old, copy.open("xb") as new:
        header = json.loads(old.read(int.from_bytes(old.read(LENGTH), "little")))
        header["__metadata__"] = {**shareable_metadata(header.get("__metadata__") or {}), **(metadata or {})}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % LENGTH)
        start = new.write(len(text).to_bytes(LENGTH, "little") + text)
        shutil.copyfileobj(old, new, 2**24)
        for key in keys:
            new.seek(start + header[key]["data_offsets"][0])
            new.write(change(key, read_weight(source, key)).contiguous().view(torch.uint8).numpy().data)
