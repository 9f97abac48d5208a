"""This is the search for an adapter's strength, which `train` and `compare` share."""

from bisect import bisect_left
from collections.abc import Callable, Iterable


def strongest(strengths: Iterable[float], harmful: Callable[[float], bool]) -> float | None:
    """Return the greatest of `strengths` that is not harmful, or None if even the least is.

    Harm is taken to grow with strength, so bisection tries only a few. The result is always one it tried.
    """
    ordered = sorted(set(strengths))
    harmless = bisect_left(ordered, True, key=harmful)
    return ordered[harmless - 1] if harmless else None
