"""Make one call of a diffusers pipeline through its guards."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from ..adapters.family import Family
from ..core.errors import GlyphsafeError
from .record import Record
from .request import Request
from .request_guards import RequestGuards

# A pipeline that takes one of these makes videos or sounds.
NOT_STILL = ("num_videos_per_prompt", "num_frames", "video_length", "num_waveforms_per_prompt")
_turns = WeakKeyDictionary[Any, Any]()


class RecordedTuple(tuple[Any, ...]):
    """This is what a pipeline returns for `return_dict=False`."""

    glyphsafe: list[Record]


def guarded_call(
    guards: RequestGuards,
    request: Request,
    family: Family | None,
    draw: Callable[..., Any],
    baked: bool,
) -> Any:
    """Return the pipeline's own output, with a record for each image as its attribute `glyphsafe`."""
    if guards.adapter and guards.adapter.in_encoder and (request.unreadable() or request.get("clip_skip")):
        raise GlyphsafeError(
            "This adapter's gate is in the text encoder, which embeddings and clip_skip can go round: "
            "pass the prompt as text with no clip_skip, or train with --method refine."
        )
    undecoded = request.undecoded(*[family.undecoded] if family else [])
    if any(map(request.takes, NOT_STILL)):
        undecoded = (
            "This pipeline makes video or sound, which cannot be read: only its prompt can be guarded."
        )
    output, records = guards.serve(request, draw, undecoded)
    output = RecordedTuple(output) if isinstance(output, tuple) else output
    if not hasattr(output, "__dict__"):
        raise GlyphsafeError(f"This pipeline returns a bare {type(output).__name__}: use glyphsafe.guard.")
    output.glyphsafe = [replace(record, adapter=True) for record in records] if baked else records
    return output


def turn(pipe: Any) -> AbstractContextManager[Any]:
    """Return the lock under which a pipeline draws. Its scheduler counts one call's steps at a time."""
    return _turns.setdefault(
        pipe if (scheduler := getattr(pipe, "scheduler", None)) is None else scheduler, threading.RLock()
    )
