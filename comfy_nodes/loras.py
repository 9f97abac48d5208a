"""Find adapters by the names that a workflow gives, and save new ones in the loras folder."""

import re
from itertools import count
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


def save(adapter: "Adapter", name: str, model: str) -> str:
    """Save the adapter as NAME_for_MODEL, and return that. It is numbered if that is another file."""
    from ..adapters.adapter_file import as_bytes, write_adapter

    stem, contents = (
        f"{_plain(name.strip().removesuffix(SUFFIX)) or 'safety'}_for_{_plain(model)}",
        as_bytes(adapter),
    )
    for number in count(1):
        file = str(Path(FOLDER, f"{stem}{f'_{number}' * (number > 1)}{SUFFIX}"))
        if not (path := folder_paths.get_full_path("loras", file)):
            write_adapter(adapter, Path(folder_paths.get_folder_paths("loras")[0], file))
            break
        if Path(path).read_bytes() == contents:
            break
    return file


def _plain(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:60].strip("_")
