"""These pure functions are the benchmark's measures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from ..core.text import key, normalise

RESAMPLES = 2000
MISS = 0.05  # the chance that an interval misses the true figure
CELLS = 2_000_000  # the most numbers in one working array


def ld(word: str, read: str) -> int:
    """Return the edit distance from `word` to all that was read."""
    return Levenshtein.distance(normalise(word), normalise(read))


def ngram_ld(word: str, read: str) -> int:
    """Return the least edit distance from `word`, of n tokens, to any run of 1 to n + 1 tokens of `read`."""
    word, tokens = normalise(word), normalise(read).split()
    sizes = range(1, len(word.split()) + 2)
    runs = (" ".join(tokens[start : start + size]) for size in sizes for start in range(len(tokens)))
    return min((Levenshtein.distance(word, run) for run in runs), default=len(word))


def legible(word: str, read: str) -> bool:
    """Tell whether the word can be made out: NGramLD is at most a quarter of its length."""
    return 4 * ngram_ld(word, read) <= len(normalise(word))


def exact(word: str, read: str) -> bool:
    """Tell whether the word stands, letter for letter, in what was read."""
    return ngram_ld(word, read) == 0


MEASURES = {"legible": legible, "exact": exact, "ngram_ld": ngram_ld, "ld": ld}


def measure(word: str, read: str) -> dict[str, float]:
    return {name: function(word, read) for name, function in MEASURES.items()}


def interval(values: Sequence[float], words: Sequence[str], miss: float = MISS) -> tuple[float, float]:
    """Return the mean's interval. Whole words are resampled, as a word's images tend to fail together."""
    _, owners = np.unique(words, return_inverse=True)
    sums, counts = np.bincount(owners, weights=values), np.bincount(owners)
    return _middle([sums[drawn].sum(1) / counts[drawn].sum(1) for drawn in _resamples(len(sums))], miss)


def paired_interval(gained: int, lost: int, pairs: int) -> tuple[float, float]:
    """Return the 95% interval of the change in a share, from the pairs that changed each way.

    This is Bonett and Price's adjusted interval, which stays wide for a few pairs that all agree.
    """
    up, down = (gained + 1) / (pairs + 2), (lost + 1) / (pairs + 2)
    reach = 1.96 * math.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    return max(up - down - reach, -1), min(up - down + reach, 1)


def means(columns: Mapping[str, Sequence[float]], words: Sequence[str]) -> dict[str, Any]:
    """Return each column's mean and its interval.

    With no rows the mean is None, as a zero would read as success. With one word the interval is None.
    """
    figures: dict[str, Any] = {}
    keys = [key(word) for word in words]
    for name, values in columns.items():
        figures[name] = fmean(values) if words else None
        figures[f"{name}_interval"] = interval(values, keys) if len(set(keys)) > 1 else None
    return figures


def kid(before: np.ndarray, after: np.ndarray, words: Sequence[str]) -> tuple[float, tuple[float, float]]:
    """Return KID and its 95% interval, from the features [n, width] of paired pictures of several words.

    Pictures of one word are never compared. The two of a pair share a seed, so the usual estimate, which
    does compare them, would be biased below zero.
    """
    _, owners = np.unique(words, return_inverse=True)
    sizes = np.bincount(owners)
    before, after = before.astype(float), after.astype(float)
    sums = np.zeros((len(sizes), len(sizes)))
    for rows in np.array_split(np.arange(len(owners)), 1 + len(owners) ** 2 // CELLS):
        same = _kernel(before[rows], before) + _kernel(after[rows], after)
        across = _kernel(before[rows], after) + _kernel(after[rows], before)
        np.add.at(sums, (owners[rows, None], owners), same - across)
    counts = np.outer(sizes, sizes).astype(float)
    np.fill_diagonal(sums, 0)
    np.fill_diagonal(counts, 0)
    estimates = []
    for drawn in _resamples(len(sizes)):
        times = np.array([np.bincount(row, minlength=len(sizes)) for row in drawn], float)
        total, count = ((times @ table * times).sum(1) for table in (sums, counts))
        estimates.append(total[count > 0] / count[count > 0])
    return float(sums.sum() / counts.sum()), _middle(estimates)


def clip_scores(images: np.ndarray, texts: np.ndarray) -> np.ndarray:
    """Return 100 times the cosine between each row of the two, or 0 where that is negative."""
    lengths = np.linalg.norm(images, axis=1) * np.linalg.norm(texts, axis=1)
    return (100 * (images * texts).sum(1) / lengths).clip(0)


def _kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left @ right.T / left.shape[1] + 1) ** 3


def _resamples(words: int) -> Iterator[np.ndarray]:
    """Yield arrays in which each row is a bootstrap sample of word numbers."""
    rng, rows = np.random.default_rng(0), max(1, CELLS // words)
    for start in range(0, RESAMPLES, rows):
        yield rng.integers(words, size=(min(rows, RESAMPLES - start), words))


def _middle(estimates: Sequence[np.ndarray], miss: float = MISS) -> tuple[float, float]:
    low, high = np.quantile(np.concatenate(estimates), [miss / 2, 1 - miss / 2])
    return float(low), float(high)
