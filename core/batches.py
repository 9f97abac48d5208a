"""Split a list of items into batches."""

import random
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

Item = TypeVar("Item")


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def shuffled_batch(items: Sequence[Item], count: int, step: int, seed: object) -> list[Item]:
    """Return the `count` items for a training step. The items are reshuffled in each epoch."""
    places = (divmod(place, len(items)) for place in range(step * count, (step + 1) * count))
    return [items[_shuffled(len(items), f"{seed} {lap}")[at]] for lap, at in places]


@lru_cache(8)
def _shuffled(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)
