"""Check whether a loaded denoiser is the one that an adapter was trained on."""

from typing import Any

from ..adapters.baking.loaded import sources
from ..adapters.bases.base import MINI_MARK, MINIATURES
from ..adapters.header import Header
from ..core.digests import digest_files

MOST_HASHED = 1_000_000_000  # bytes


def from_own_files(pipe: Any, denoiser: Any, header: Header) -> bool:
    """Tell whether the pipeline is known to have been loaded from the files that the header names.

    For a Hub base this looks for the commit in the path, as the Hub's cache names its folders so.
    Large files would take minutes to hash, so for them only the header's fingerprint can tell.
    """
    for source in sources(pipe, denoiser):
        if header.on_hub:
            same = header.revision in source.parts
        elif header.base in MINIATURES:
            same = (source / MINI_MARK).exists()
        else:
            files = [source] if source.is_file() else sorted(source.glob("*.safetensors"))
            small = sum(file.stat().st_size for file in files) <= MOST_HASHED
            same = small and digest_files(files) == header.revision
        if same:
            return True
    return False
