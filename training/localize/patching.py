"""Activation patching: generate one prompt while some attention layers read another."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from PIL import Image

from ...adapters.encoded_prompts import EncodedPrompts
from ...adapters.model import Model


@contextmanager
def patched(model: Model, layers: Sequence[str], text: EncodedPrompts, count: int) -> Iterator[None]:
    """In `layers`, copy the keys and values of the batch's last `count` prompts to the `count` before."""
    attention = model.family.text_attention(model.denoiser)

    def copy(_: Any, __: Any, output: torch.Tensor) -> None:
        states = model.family.prompt_part(model.pipe, model.sampling, output, text)
        states[-2 * count : -count] = states[-count:]

    with ExitStack() as hooks:
        for path in (path for layer in layers for path in attention[layer]):
            hooks.enter_context(model.denoiser.get_submodule(path).register_forward_hook(copy))
        yield


def draw(model: Model, text: EncodedPrompts, seeds: Sequence[int]) -> tuple[torch.Tensor, list[Image.Image]]:
    """Return the finished samples [n, ...] and their pictures.

    The samples are the scheduler's last output, so they are in the denoiser's own space: no VAE has to
    encode a picture, and no scale or shift can be forgotten.
    """
    scheduler, last = model.pipe.scheduler, {}
    step = scheduler.step

    @wraps(step)  # pipelines read its signature
    def recording(*args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        last["samples"] = result[0]
        return result

    scheduler.step = recording
    try:
        pictures = model.sample(text, seeds)
    finally:
        del scheduler.step
    return last["samples"].float().cpu(), pictures
