"""Find adapters by the names that a workflow gives, and save new ones in the loras folder."""

import hashlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

import folder_paths

from ..core.errors import GlyphsafeError

if TYPE_CHECKING:
    from ..adapters.adapter_file import Adapter

FOLDER, SUFFIX = "glyphsafe", ".safetensors"


def stamp(name: str | None) -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced, so that ComfyUI runs the node again."""
    path = folder_paths.get_full_path("loras", name) if name else None
    return (Path(path).stat().st_mtime_ns, Path(path).stat().st_size) if path else None


def from_folder(name: str) -> "Adapter":
    from ..adapters.adapter_file import is_ours, read_adapter

    if not (path := folder_paths.get_full_path("loras", name)):
        raise GlyphsafeError(f"There is no {name!r} in the loras folder.")
    try:
        if not is_ours(Path(path)):
            raise GlyphsafeError(
                f"{name} is not a glyphsafe adapter: choose one that Build or `glyphsafe train` made."
            )
        return read_adapter(Path(path))
    except GlyphsafeError as error:  # a node has no room for the whole path
        raise GlyphsafeError(str(error).replace(path, name)) from None


def is_adapter(name: str) -> bool:
    try:
        return bool(from_folder(name))
    except GlyphsafeError:
        return False


def from_hub(name: str) -> "Adapter":
    from ..adapters.adapter_file import read_adapter
    from ..adapters.hub import fetch_adapter

    return read_adapter(fetch_adapter(name))


def save(adapter: "Adapter", name: str) -> str:
    """Save the adapter and return its name, which holds a digest so that no other file is replaced."""
    from ..adapters.adapter_file import as_bytes, write_adapter

    stem = re.sub(r"[^\w-]+", "_", name.strip().removesuffix(SUFFIX))[:60].strip("_") or "safety"
    digest = hashlib.sha256(as_bytes(adapter)).hexdigest()[:10]
    file = Path(FOLDER, f"{stem}_{adapter.header.family}_{digest}{SUFFIX}")
    if not folder_paths.get_full_path("loras", str(file)):
        write_adapter(adapter, Path(folder_paths.get_folder_paths("loras")[0], file))
    return str(file)
