"""Put Text Guard's previews in ComfyUI's folder of temporary files, from which the editor shows them."""

from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

import folder_paths

from ..core.files import atomic
from ..guards.image_guard import GuardedImage, preview

MOST = 6  # for one batch


def save_previews(results: Sequence[GuardedImage]) -> list[str]:
    """Return the names of the files, which hold no workflow."""
    names = [f"glyphsafe_{uuid4().hex}.png" for _ in results[:MOST]]
    for name, result in zip(names, results, strict=False):
        with atomic(Path(folder_paths.get_temp_directory(), name)) as draft:
            preview(result).save(draft, "PNG")
    return names
