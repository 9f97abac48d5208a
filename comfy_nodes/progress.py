"""Show ComfyUI's progress bar, and obey its Cancel button."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar

Item = TypeVar("Item")


def tracked(items: Sequence[Item]) -> Iterator[Item]:
    bar = ProgressBar(len(items))
    for item in items:
        throw_exception_if_processing_interrupted()  # the bar looks too, but skips small steps
        yield item
        bar.update(1)
