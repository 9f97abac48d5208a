"""Each file or folder here defines one method, as `METHOD`.

`--help` imports them and must be quick, so they import torch, and modules that need it, inside functions.
"""

from ...core.discovery import discover
from ...core.errors import GlyphsafeError
from ..config.method import Method

DEFAULT_METHOD = "gate"
FALLBACK_METHOD = "refine"  # the default for a family whose denoiser has no layer for a gate
_FOUND = discover(__name__, "METHOD")
METHODS: dict[str, Method] = {name: _FOUND[name] for name in (DEFAULT_METHOD, FALLBACK_METHOD, *_FOUND)}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise GlyphsafeError(f"There is no method {name!r}: use {', '.join(METHODS)}.")
    return METHODS[name]
