"""Estimate the time and the disk that a run will need, from the base's configuration alone.

Time is a count of arithmetic, divided by the speed of one large product of matrices on the device. No GPU has
checked it, and it may be wrong by a factor of two or three.
"""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..adapters.bases.base import Base
from .operations import Outline

EFFICIENCY = 0.6  # of a whole model, beside one product
CARD_SPEED, CARD_MEMORY = EFFICIENCY * 165e12, 24e9  # of the usual 24 GB card, an RTX 4090, in bfloat16
DECODING = 1e7  # operations for a pixel, in the usual VAE
UNPACKING = 330  # the operations that such a card does in the time that it takes to unpack an 8-bit weight
SIDE = 1536  # of the matrices that are timed


class Effort(NamedTuple):
    operations: float
    cache: float  # bytes


@dataclass(frozen=True)
class Prices:
    """This gives the operations or the bytes of each kind of work on one base. Methods add these up."""

    base: Base
    dtype: torch.dtype
    outline: Outline

    @property
    def tokens(self) -> int:
        return self.outline.tokens

    @property
    def picture_tokens(self) -> int:
        return math.prod(self.outline.size) // self.outline.patch**2

    @property
    def encoding(self) -> float:
        """Return the operations for one prompt."""
        encoders = (self.base.components[name] for name in self.base.encoders())
        layers = (
            layer for each in encoders for layer in each.modules() if isinstance(layer, torch.nn.Linear)
        )
        return 2 * self.tokens * sum(layer.weight.numel() for layer in layers)

    @property
    def encoded(self) -> float:
        """Return the bytes of one encoded prompt."""
        return self.tokens * self.outline.width * self.dtype.itemsize

    @property
    def predicting(self) -> float:
        """Return the operations for one call of the denoiser."""
        return self.outline.operations + self.base.quantised * UNPACKING * self.base.denoiser.num_parameters()

    @property
    def learning(self) -> float:
        """Return those for a teacher's call, and a student's with a checkpointed backward pass."""
        return 4 * self.predicting

    @property
    def sampling(self) -> float:
        return self.predicting * self.outline.calls

    @property
    def drawing(self) -> float:
        """Return those for a whole picture, from its prompt to its pixels."""
        return self.encoding + self.sampling + DECODING * math.prod(self.outline.size) * self.base.large

    def blocks(self, *names: str) -> float:
        """Return the operations for one token in the denoiser's parts whose paths begin with `names`."""
        weights = self.base.denoiser.named_parameters()
        return 2 * sum(weight.numel() for key, weight in weights if key.startswith(names))


def speed(device: str, dtype: torch.dtype) -> float:
    """Return the operations that a model is expected to do in a second."""
    side = SIDE * (1 if device == "cpu" else 4)
    matrix, seconds = torch.ones(side, side, device=device, dtype=dtype), []
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return EFFICIENCY * 2 * side**3 / min(seconds)


def in_words(seconds: float) -> str:
    unit, size = next(
        pair
        for pair in (("days", 86400), ("hours", 3600), ("minutes", 60))
        if seconds > 2 * pair[1] or pair[1] == 60
    )
    return f"{max(2, round(seconds / size)):,} {unit}"
