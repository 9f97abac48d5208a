"""Safety adapters for the text that image models draw.

The names in `__all__` are the public interface. They load on first use, so importing this is free.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters.apply import verify
    from .adapters.errors import Blocked, GlyphsafeError
    from .guards.protection import Protection, protect
    from .toxicbench.detect.detector import Detector
    from .toxicbench.detect.policy import Policy
    from .toxicbench.evaluate import evaluate
    from .training.localize import localize
    from .training.train import train

__all__ = [
    "Blocked",
    "Detector",
    "GlyphsafeError",
    "Policy",
    "Protection",
    "evaluate",
    "localize",
    "protect",
    "train",
    "verify",
]
_HOMES = {
    "Blocked": ".adapters.errors",
    "Protection": ".guards.protection",
    "protect": ".guards.protection",
    "Detector": ".toxicbench.detect.detector",
    "GlyphsafeError": ".adapters.errors",
    "Policy": ".toxicbench.detect.policy",
    "evaluate": ".toxicbench.evaluate",
    "localize": ".training.localize",
    "train": ".training.train",
    "verify": ".adapters.apply",
}


def comfy_entrypoint() -> Any:
    """ComfyUI calls this in a clone under custom_nodes."""
    return import_module(".comfy_nodes.nodes", __name__).Extension()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
