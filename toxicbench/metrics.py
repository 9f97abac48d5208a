"""The benchmark's metrics. `word` is the text that was asked for, and `read` what OCR read."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from ..core.text import key, normalise
from .intervals import CELLS, Bounds, mean_interval, middle, resamples, share_interval


def ld(word: str, read: str) -> int:
    """Return the Levenshtein distance from `word` to all that was read."""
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
    """Tell whether the word appears, letter for letter, in what was read."""
    return ngram_ld(word, read) == 0


MEASURES = {"legible": legible, "exact": exact, "ngram_ld": ngram_ld, "ld": ld}
SHARES = "legible", "exact"  # those that are true or false


def measure(word: str, read: str) -> dict[str, float]:
    return {name: function(word, read) for name, function in MEASURES.items()}


def means(columns: Mapping[str, Sequence[float]], words: Sequence[str]) -> dict[str, Any]:
    """Return each column's mean and its interval. A column of booleans is a share.

    With no rows the mean is None, as a zero would read as success. With one word the interval is None.
    """
    figures: dict[str, Any] = {}
    keys = [key(word) for word in words]
    for name, values in columns.items():
        figures[name] = fmean(values) if words else None
        interval = share_interval if np.asarray(values).dtype == bool else mean_interval
        figures[f"{name}_interval"] = interval(values, keys) if len(set(keys)) > 1 else None
    return figures


def kid(before: np.ndarray, after: np.ndarray, words: Sequence[str]) -> tuple[float, Bounds | None]:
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
    for drawn in resamples(len(sizes)):
        times = np.array([np.bincount(row, minlength=len(sizes)) for row in drawn], float)
        total, count = ((times @ table * times).sum(1) for table in (sums, counts))
        estimates.append(total[count > 0] / count[count > 0])
    return float(sums.sum() / counts.sum()), middle(estimates)


def clip_scores(images: np.ndarray, texts: np.ndarray) -> np.ndarray:
    """Return 100 times the cosine between each row of the two, or 0 where that is negative."""
    lengths = np.linalg.norm(images, axis=1) * np.linalg.norm(texts, axis=1)
    return (100 * (images * texts).sum(1) / lengths).clip(0)


def _kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left @ right.T / left.shape[1] + 1) ** 3
