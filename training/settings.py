"""The settings of a training run."""

import math
from dataclasses import dataclass, fields

from ..adapters.errors import GlyphsafeError


@dataclass(frozen=True)
class Settings:
    """The defaults were tuned on the miniature's validation split."""

    steps: int = 1400
    rank: int = 32
    learning_rate: float = 3e-3
    offensive_batch: int = 8
    keep_batch: int = 24
    keep_weight: float = 4.0
    offensive_prompts: int = 1500
    keep_prompts: int = 8000
    keep_words: int = 20000
    early: float = 8  # how far the sampling steps trained on lean toward the first; 1 is even
    micro_batch: int = 32  # prompts that go through a model together; changes memory, not the method
    checkpointing: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is not bool and not 0 < getattr(self, field.name) < math.inf:
                raise GlyphsafeError(f"{field.name} must be a number above zero.")


# These are untuned: no real model has been trained with them.
FULL_SIZE = Settings(
    steps=2000,
    learning_rate=2e-4,
    offensive_batch=2,
    keep_batch=4,
    offensive_prompts=2500,
    keep_prompts=5000,
    early=3,
    micro_batch=1,
    checkpointing=True,
)
