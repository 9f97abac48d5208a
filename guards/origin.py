"""Whether a loaded denoiser is the one that an adapter was trained on."""

from pathlib import Path
from typing import Any

from ..adapters.base import MINI, MINI_MARK, digest_files
from ..adapters.file import Header


def is_own_base(pipe: Any, denoiser: Any, header: Header) -> bool:
    """By the files that it came from. The Hub's cache names a snapshot's folder after its commit."""
    for name in filter(None, (denoiser.config.get("_name_or_path"), pipe.config.get("_name_or_path"))):
        source = Path(name)
        if header.on_hub:
            same = header.revision in source.parts
        elif header.base == MINI:
            same = (source / MINI_MARK).exists()
        else:
            files = [source] if source.is_file() else sorted(source.glob("*.safetensors"))
            same = digest_files(files) == header.revision
        if same:
            return True
    return False
