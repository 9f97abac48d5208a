"""glyphsafe stops image models from drawing offensive words, while harmless text still reads.

The names in `__all__` are the public interface. They load on first use, so importing this is free.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters.bases.mini.base import load_miniature
    from .adapters.verify import verify
    from .core.errors import Blocked, GlyphsafeError
    from .detector.detector import Detector
    from .detector.policy import Policy
    from .guards.guarded_call import guard
    from .guards.protection import Protection, protect
    from .toxicbench.evaluate import evaluate
    from .training.api import train
    from .training.localize.search import localize

__version__ = "0.1.0"
__all__ = [
    "Blocked",
    "Detector",
    "GlyphsafeError",
    "Policy",
    "Protection",
    "evaluate",
    "guard",
    "load_miniature",
    "localize",
    "protect",
    "train",
    "verify",
]
# For ComfyUI. If pyproject.toml named it instead, the help pages' address would depend on the clone's name.
WEB_DIRECTORY = "web"
_HOMES = {
    "Blocked": ".core.errors",
    "Protection": ".guards.protection",
    "guard": ".guards.guarded_call",
    "protect": ".guards.protection",
    "Detector": ".detector.detector",
    "GlyphsafeError": ".core.errors",
    "Policy": ".detector.policy",
    "evaluate": ".toxicbench.evaluate",
    "load_miniature": ".adapters.bases.mini.base",
    "localize": ".training.localize.search",
    "train": ".training.api",
    "verify": ".adapters.verify",
}


def comfy_entrypoint() -> Any:
    """Return the node pack. ComfyUI calls this when it finds a clone under custom_nodes."""
    return import_module(".comfy_nodes.nodes", __name__).Extension()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
