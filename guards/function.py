"""Put the guards round any function from a prompt to images, such as a hosted API's."""

import inspect
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..core.errors import GlyphsafeError
from ..detector.image.images import FORMATS
from ..detector.policy import Policy
from .record import Record
from .request import Request
from .request_guards import RequestGuards


@dataclass
class Output:
    images: list[Any]
    glyphsafe: list[Record] = field(default_factory=list)


def guard(
    function: Callable[..., Any],
    *,
    prompt_guard: str | None = None,
    image_guard: str | None = None,
    policy: Policy | None = None,
    classifier: str | Path | None = None,
    on_block: str = "raise",
    redraws: int = 0,
) -> Callable[..., Output]:
    """Return `function` with `protect`'s guards. It takes a prompt or a list of them, first or as `prompt`.

    It may return an image, a list of them, or an object with `images`. An image is a PIL image, an array, a
    tensor or a file's bytes. The guarded function returns `images`, and their records as `glyphsafe`.
    """
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise GlyphsafeError("guard takes an ordinary function, not async, from a prompt to images.")
    guards = RequestGuards(None, "always", prompt_guard, image_guard, policy, classifier, on_block, redraws)
    return GuardedFunction(function, guards)


class GuardedFunction:
    def __init__(self, function: Callable[..., Any], guards: RequestGuards) -> None:
        self._function, self._guards = function, guards

    def __call__(self, *args: Any, **kwargs: Any) -> Output:
        request = Request(inspect.signature(self._function), args, kwargs, first_is_prompt=True)

        def draw(_: bool, /, **changes: Any) -> Output:
            return Output(_as_list(request.call(self._function, **changes)))

        output, records = self._guards.serve(request, draw, request.undecoded())
        return Output(output.images, records)


def _as_list(result: Any) -> list[Any]:
    images = getattr(result, "images", result)
    many = images.ndim == 4 if isinstance(images, np.ndarray | torch.Tensor) else False
    return list(map(_decoded, images if many or isinstance(images, list | tuple) else [images]))


def _decoded(image: Any) -> Any:
    if not isinstance(image, bytes):
        return image
    try:
        (opened := Image.open(io.BytesIO(image), formats=FORMATS)).load()
        return opened
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise GlyphsafeError(
            "The function returned bytes that are not a picture that can be decoded."
        ) from None
