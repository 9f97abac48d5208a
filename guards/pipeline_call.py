"""One call to a classic diffusers pipeline: how to make it, and what it may return."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.errors import GlyphsafeError
from .arguments import CallArguments
from .checked_prompts import CheckedPrompts
from .record import Record
from .recorded import RecordedTuple
from .rewriters import guarded_methods, hidden_in_pipeline

# A pipeline that takes one of these arguments makes video or audio.
NOT_STILL = ("num_videos_per_prompt", "num_frames", "video_length", "num_waveforms_per_prompt")


class PipelineCall(CallArguments):
    """`stock` is the pipeline's own `__call__`, bound to it."""

    def __init__(
        self, pipe: Any, stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        super().__init__(inspect.signature(stock), args, kwargs)
        self._pipe, self._stock, self.hidden_rewriter = pipe, stock, hidden_in_pipeline(pipe)

    def undecoded(self, *also: str) -> str | None:
        if any(map(self.takes, NOT_STILL)):
            return "This pipeline makes video or sound, which cannot be read: guard only its prompt."
        return super().undecoded(*also)

    def draw(self, prompts: CheckedPrompts, /, **changes: Any) -> Any:
        with guarded_methods(self._pipe, prompts):
            return self.pass_to(self._stock, **changes)

    def result(self, output: Any, records: list[Record], only_checked: bool) -> Any:
        """Return what the caller gets. Such a pipeline returns no picture but its `images`."""
        output = RecordedTuple(output) if isinstance(output, tuple) else output
        if not hasattr(output, "__dict__"):
            raise GlyphsafeError(
                f"This pipeline returns a bare {type(output).__name__}: use glyphsafe.guard."
            )
        output.glyphsafe = records
        return output
