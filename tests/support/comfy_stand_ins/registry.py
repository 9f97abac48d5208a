"""Registers a function as a node, and finds the pack's modules."""

import sys
from importlib import import_module
from unittest.mock import patch

NODE_CLASS_MAPPINGS = {}


def ours(module):
    (pack,) = (name for name in list(sys.modules) if name.endswith("glyph-safe"))
    return import_module(f"{pack}.{module}")


def with_weights():
    """Within this, a new layer has weights at once. On a GPU, ComfyUI otherwise waits for a file's."""
    return patch("comfy.memory_management.aimdo_enabled", False)


def node(inputs, outputs=()):
    def register(function):
        members = {
            "INPUT_TYPES": classmethod(lambda _: {"required": {k: (v, {}) for k, v in inputs.items()}}),
            "RETURN_TYPES": outputs,
            "OUTPUT_NODE": not outputs,
            "FUNCTION": "run",
            "run": lambda _, **given: function(**given),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)
        return function

    return register
