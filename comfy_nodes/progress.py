"""Show ComfyUI's progress bar and the time left, and stop when the user cancels."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar
from comfy_execution.utils import get_executing_context
from server import PromptServer

Item = TypeVar("Item")
EVENT = "glyphsafe.progress"  # which web/jobs.js listens for
PAUSE = 1.0  # seconds between two messages


def tracked(items: Sequence[Item], title: str | None = None, done: int = 0) -> Iterator[Item]:
    """Yield the items. With a title, the node shows the time left. `done` counts an earlier job's items."""
    bar, start, told = ProgressBar(total := done + len(items)), time.monotonic(), -PAUSE
    for count, item in enumerate(items):
        throw_exception_if_processing_interrupted()  # the bar checks this too, but not on small steps
        if title and (spent := time.monotonic() - start) - told >= PAUSE:
            left = f", about {_duration(spent / count * (len(items) - count))} left" if count else ""
            _tell(f"{title}: {(done + count) / total:.0%}{left}.")
            told = spent
        yield item
        bar.update_absolute(done + count + 1)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _tell(text: str) -> None:
    job, server = get_executing_context(), PromptServer.instance
    if job:  # to every tab, as the one that started the job may have been closed
        server.send_sync(EVENT, {"prompt_id": job.prompt_id, "node": job.node_id, "text": text})
