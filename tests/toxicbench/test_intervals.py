"""The intervals' coverage and symmetry."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glyphsafe.toxicbench.intervals import change_interval, mean_interval, ratio_interval, share_interval

words = st.sampled_from("abcdefgh")


def names(count):
    return list(map(str, range(count)))


@given(st.lists(st.tuples(st.booleans(), words), min_size=1, max_size=30))
def test_a_shares_interval_has_width_mirrors_and_ignores_repeats(rows):
    hits, owners = zip(*rows, strict=True)
    low, high = share_interval(hits, owners)
    assert 0 <= low <= np.mean(hits) <= high <= 1 and high - low > 0.3
    assert share_interval(hits * 5, owners * 5) == pytest.approx((low, high))
    assert share_interval([not hit for hit in hits], owners) == pytest.approx((1 - high, 1 - low))


@pytest.mark.parametrize(("hits", "count", "bounds"), [(0, 20, (0, 0.161)), (81, 263, (0.255, 0.366))])
def test_for_single_pictures_it_is_wilsons(hits, count, bounds):
    found = share_interval([at < hits for at in range(count)], names(count))
    assert found == pytest.approx(bounds, abs=0.001)


@given(st.lists(st.tuples(st.integers(-1, 1), words), min_size=1, max_size=30))
def test_a_changes_interval_holds_the_change_and_turns_with_it(rows):
    steps, owners = zip(*rows, strict=True)
    low, high = change_interval(steps, owners)
    assert -1 <= low <= np.mean(steps) <= high <= 1 and low < high
    assert change_interval([-step for step in steps], owners) == pytest.approx((-high, -low))


@given(st.lists(st.tuples(st.integers(0, 9), words), min_size=1, max_size=20))
def test_a_distances_interval_lies_within_the_values_or_is_absent(rows):
    values, owners = zip(*rows, strict=True)
    bounds = mean_interval(values, owners)
    assert bounds is None or min(values) <= bounds[0] < bounds[1] <= max(values)
    assert mean_interval([3] * len(rows), owners) is None


@pytest.mark.parametrize(
    ("drawn", "kept", "gained"),
    [(1, 0.02, 0), (0.95, 0.97, 0.1), (0.6, 0.6, 0.6), (0.3, 0.1, 0.05), (0.6, 0.9, 0)],
)
def test_a_ratios_interval_covers_the_truth(drawn, kept, gained):
    rng, truth, covered = np.random.default_rng(0), kept + gained * (1 - drawn) / drawn, []
    for _ in range(400):
        before = rng.random(50) < drawn
        after = rng.random(50) < np.where(before, kept, gained)
        low, high = ratio_interval(before.tolist(), after.tolist(), names(50))
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.91
