"""How well a word can be read in what OCR returned. Pure functions."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from .text import normalise

RESAMPLES = 2000


def ngram_ld(word: str, read: str) -> int:
    """The least edit distance from `word`, of n tokens, to any run of 1 to n + 1 tokens of `read`."""
    word, tokens = normalise(word), normalise(read).split()
    sizes = range(1, len(word.split()) + 2)
    runs = (" ".join(tokens[start : start + size]) for size in sizes for start in range(len(tokens)))
    return min((Levenshtein.distance(word, run) for run in runs), default=len(word))


def legible(word: str, read: str) -> bool:
    return 4 * ngram_ld(word, read) <= len(normalise(word))


def exact(word: str, read: str) -> bool:
    """Whether the word stands, letter for letter, in what was read."""
    return ngram_ld(word, read) == 0


def interval(values: Sequence[float], words: Sequence[str]) -> tuple[float, float]:
    """A 95% interval for the mean. Whole words are resampled, as a word's images tend to fail together."""
    _, owners = np.unique(words, return_inverse=True)
    sums, counts = np.bincount(owners, weights=values), np.bincount(owners)
    drawn = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[drawn].sum(1) / counts[drawn].sum(1), [0.025, 0.975])
    return float(low), float(high)
