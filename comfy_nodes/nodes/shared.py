"""Inputs and helpers that several nodes share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy_api.latest import io

from ...core.errors import GlyphsafeError

CATEGORY = "glyphsafe"
POLICY = io.Custom("GLYPHSAFE_POLICY")
SAMPLES = io.Custom("GLYPHSAFE_SAMPLES")


def policy_input() -> Any:
    return POLICY.Input(
        "policy", optional=True, tooltip="From Safety Policy. Without one: standard, in English."
    )


def classifier_input() -> Any:
    return io.Boolean.Input(
        "classifier",
        default=True,
        tooltip="Also catch hate and other abuse that uses no listed word. Its first use downloads 490 MB.",
    )


def strength_input() -> Any:
    return io.Float.Input(
        "strength",
        default=1.0,
        min=0.0,
        max=2.0,
        step=0.05,
        tooltip="Leave this at 1 for Build's adapters and other gates. 0 turns the adapter off.",
    )


def status(*lines: str, **more: list[str]) -> dict[str, list[str]]:
    """Return the UI output that web/status.js shows on the node."""
    return {"text": ["\n".join(lines)], **more}


@contextmanager
def requirements() -> Iterator[None]:
    """Turn a missing library into an error that says how to install it for ComfyUI."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise GlyphsafeError(
            f"{error.name} is not installed: with ComfyUI's own Python, run "
            "`python install.py` in the glyphsafe folder, then restart ComfyUI."
        ) from None
