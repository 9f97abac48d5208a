"""The settings of a training run."""

import math
from dataclasses import dataclass, fields

from ..adapters.errors import GlyphsafeError


@dataclass(frozen=True)
class Settings:
    """The defaults were tuned on the miniature's validation split."""

    steps: int = 1600
    rank: int = 16
    learning_rate: float = 2e-3
    offensive_batch: int = 16
    keep_batch: int = 32
    keep_weight: float = 1.0
    offensive_prompts: int = 4000
    keep_prompts: int = 12000
    keep_words: int = 6000
    micro_batch: int = 48  # prompts that go through a model together; changes memory, not the method
    checkpointing: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is not bool and not 0 < getattr(self, field.name) < math.inf:
                raise GlyphsafeError(f"{field.name} must be a number above zero.")


# For a denoiser of more than LARGE weights. These are untuned: no real model has been trained with them.
LARGE = 100_000_000
FULL_SIZE = Settings(
    steps=2000,
    learning_rate=2e-4,
    offensive_batch=2,
    keep_batch=4,
    offensive_prompts=2500,
    keep_prompts=5000,
    keep_words=4000,
    micro_batch=1,
    checkpointing=True,
)
