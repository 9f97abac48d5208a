"""Safety adapters for the text that image models draw.

The names in `__all__` are the public interface. They load on first use, so importing this is free.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters.apply import verify
    from .adapters.errors import GlyphsafeError
    from .training.train import train

__all__ = ["GlyphsafeError", "train", "verify"]
_HOMES = {"GlyphsafeError": ".adapters.errors", "train": ".training.train", "verify": ".adapters.apply"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
