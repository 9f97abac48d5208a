"""Each file here defines one method as `METHOD`. Nothing outside this folder branches on a method.

`--help` reads these files and must answer at once, so they import torch, and the modules that need it,
inside their functions.
"""

from ...core.discovery import discover
from ...core.errors import GlyphsafeError
from ..config.method import Method

METHODS: dict[str, Method] = discover(__name__, "METHOD")
DEFAULT_METHOD = "gate"
# It serves every family. Recipes and flags of version 1 mean it without saying so.
FALLBACK_METHOD = "refine"


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise GlyphsafeError(f"There is no method {name!r}: use {', '.join(METHODS)}.")
    return METHODS[name]
