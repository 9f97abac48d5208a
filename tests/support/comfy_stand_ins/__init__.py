"""Test-only nodes for the test server, as ComfyUI's own loaders want full-size models."""

from . import encoders, models, probes
from .registry import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "encoders", "models", "probes"]
