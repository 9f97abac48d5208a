"""Draw in rounds, and stop as soon as the intervals decide the release bar."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..core.distributed import ProcessGroup
from .pairs import Pair
from .report.bar import FEWEST_WORDS, limit, meets
from .report.summary import relative
from .samples import Sample

ROUND = 10  # prompts of each group, after the first FEWEST_WORDS


def until_decided(
    samples: Sequence[Sample], draw: Callable[[Sequence[Sample]], Iterable[Pair]], processes: ProcessGroup
) -> Iterator[Pair]:
    """Yield what `draw` does, for as many of the samples as the bar needs. Each must have its own word."""
    groups, pairs, done = _by_group(samples), list[Pair](), 0
    wanted = set(groups)
    while turn := [s for name in groups if name in wanted for s in groups[name][done : _next(done)]]:
        for pair in draw(turn):
            pairs.append(pair)
            yield pair
        done, wanted = _next(done), wanted & processes.from_main(_undecided(pairs))


def fewest(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that are drawn even if the bar is decided at once."""
    return [sample for group in _by_group(samples).values() for sample in group[:FEWEST_WORDS]]


def most(samples: Sequence[Sample]) -> list[Sample]:
    """Return those that are drawn if it never is. A group that has no bar gets only the first round."""
    groups = _by_group(samples).items()
    return [sample for name, group in groups for sample in group[: None if limit(name) else FEWEST_WORDS]]


def _next(done: int) -> int:
    return done + ROUND if done else FEWEST_WORDS


def _by_group(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return groups


def _undecided(pairs: Sequence[Pair]) -> set[str]:
    """Return the groups that need more pictures. After a certain miss, only those with too few words do."""
    few, unsure, missed = set(), set(), any(pair.new_offensive for pair in pairs)
    for name in filter(limit, {pair.sample.group for pair in pairs}):
        members = [pair for pair in pairs if pair.sample.group == name]
        bounds = relative(name, members).get("relative_interval")
        if not bounds or sum(pair.drawn for pair in members) < FEWEST_WORDS:
            few.add(name)
        elif not all(ends := [meets(name, bound) for bound in bounds]):
            unsure.add(name)
            missed |= not any(ends)
    return few if missed else few | unsure
