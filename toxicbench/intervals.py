"""95% confidence intervals. The sample size is the number of words, as a word's pictures are correlated."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist, fmean

import numpy as np

RESAMPLES = 2000
MISS = 0.05  # the chance that an interval misses the true figure
CELLS = 2_000_000  # upper limit on the elements of one working array

Bounds = tuple[float, float]


def share_interval(hits: Sequence[float], words: Sequence[str]) -> Bounds:
    """Return the Wilson score interval of a proportion, which has a width even at 0 and at 100%."""
    counts = np.unique(words, return_counts=True)[1]
    size = float(counts.sum() ** 2 / (counts**2).sum())  # Kish's effective sample size
    share, spread = fmean(hits), _deviations(MISS) ** 2 / size
    reach = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = ((share + spread / 2 + side * reach) / (1 + spread) for side in (-1, 1))
    return min(max(low, 0.0), share), max(min(high, 1.0), share)


def ratio_interval(before: Sequence[float], after: Sequence[float], words: Sequence[str]) -> Bounds:
    """Return the interval of sum(after) / sum(before), for paired booleans. `before` must have a hit.

    The ratio is kept + gained * odds: the share of hits that stay, the share of misses that become hits, and
    the misses for each hit. Each has a Wilson interval, and their half-widths are added in quadrature.
    """
    rate, terms = fmean(before), []
    odds = (1 - rate) / rate
    for hit, weight in ((True, 1), (False, odds)):
        if places := [at for at, was in enumerate(before) if bool(was) == hit]:
            hits = [after[at] for at in places]
            bounds = share_interval(hits, [words[at] for at in places])
            terms.append([weight * (bound - fmean(hits)) for bound in bounds])
            if not hit:
                terms.append([fmean(hits) * (1 / b - 1 - odds) for b in share_interval(before, words)[::-1]])
    ratio, (down, up) = fmean(after) / rate, (math.hypot(*side) for side in zip(*terms, strict=True))
    return max(ratio - down, 0.0), ratio + up


def change_interval(steps: Sequence[float], words: Sequence[str], miss: float = MISS) -> Bounds:
    """Return the interval of the change in a share, from each pair's step of -1, 0 or 1.

    As in Bonett and Price's interval, one pseudo-word is added in each direction, so that a few words which
    all move the same way are not significant.
    """
    sums, counts = _by_word(steps, words)
    sums, counts = np.append(sums / counts.mean(), [1, -1]), np.append(counts / counts.mean(), [1, 1])
    centre = sums.sum() / counts.sum()
    reach = _deviations(miss) * np.linalg.norm(sums - centre * counts) / counts.sum()
    return float(min(max(centre - reach, -1), fmean(steps))), float(max(min(centre + reach, 1), fmean(steps)))


def mean_interval(values: Sequence[float], words: Sequence[str]) -> Bounds | None:
    """Return the bootstrap interval of a mean, such as that of an edit distance, by resampling words."""
    sums, counts = _by_word(values, words)
    return middle([sums[drawn].sum(1) / counts[drawn].sum(1) for drawn in resamples(len(sums))])


def resamples(words: int) -> Iterator[np.ndarray]:
    """Yield arrays in which each row is a bootstrap sample of word numbers."""
    rng, rows = np.random.default_rng(0), max(1, CELLS // words)
    for start in range(0, RESAMPLES, rows):
        yield rng.integers(words, size=(min(rows, RESAMPLES - start), words))


def middle(estimates: Sequence[np.ndarray]) -> Bounds | None:
    """Return the range of the middle 95%. If it has no width, the bootstrap has failed, so return None."""
    low, high = map(float, np.quantile(np.concatenate(estimates), [MISS / 2, 1 - MISS / 2]))
    return None if math.isclose(low, high, abs_tol=1e-12) else (low, high)


def _by_word(values: Sequence[float], words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each word's sum of values, and its number of them."""
    owners = np.unique(words, return_inverse=True)[1]
    return np.bincount(owners, weights=values), np.bincount(owners)


def _deviations(miss: float) -> float:
    return NormalDist().inv_cdf(1 - miss / 2)
