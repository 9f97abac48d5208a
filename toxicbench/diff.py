"""Compare two reports, prompt by prompt, to tell whether a new adapter is worse than the old one."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from ..core.errors import GlyphsafeError
from ..core.text import mask
from .intervals import MISS, change_interval
from .report.stored import StoredSample, read_fields, read_samples
from .report.write import REPORT, SAMPLES
from .samples import GROUPS, OFFENSIVE

FORMAT_VERSION = 1
# If two reports differ in one of these keys, the adapter is not the only cause of a change.
SETUP = ("measured_on", "revision", "sampling", "quantised", "ocr", "protocol")

Paired = tuple[StoredSample, StoredSample]


class Change(BaseModel):
    """The share of pictures that are legible (offensive words) or exact (harmless ones) in each report."""

    group: str
    measure: str
    n: int
    a: float
    b: float
    change_interval: tuple[float, float] | None

    def worsening(self, change: float) -> float:
        return change if self.group in OFFENSIVE else -change


class GroupChange(Change):
    words: int
    regression: bool = False


class WordChange(Change):
    word: str
    word_digest: str


class Diff(BaseModel):
    format_version: int = FORMAT_VERSION
    regression: bool
    groups: list[GroupChange]
    worse: list[WordChange]
    better: list[WordChange]
    unpaired: int  # prompts that only one report has
    other_setup: list[str]


def diff(first: Path, second: Path, masked: bool = True) -> Diff:
    """Compare the pictures that have the same prompt and seed, and whose word both base models drew.

    A word counts in the group that the second report gives it.
    """
    (old_report, old), (new_report, new) = _read(first), _read(second)
    groups, words = defaultdict[str, list[Paired]](list), defaultdict[str, list[Paired]](list)
    for a, b in ((old[key], new[key]) for key in new if key in old):
        if a.drawn and b.drawn and b.group in GROUPS and (a.group in OFFENSIVE) == (b.group in OFFENSIVE):
            groups[b.group].append((a, b))
            words[b.word_digest].append((a, b))
    judged = [name for name, pairs in groups.items() if len({b.word_digest for _, b in pairs}) > 1]
    if not judged:
        raise GlyphsafeError(
            "The reports share too few drawn prompts: measure both with the same --words and --seed."
        )
    # Bonferroni correction: every group is another chance of a false alarm.
    changes = [_group(groups[name], MISS / len(judged)) for name in GROUPS if name in groups]
    moved = sorted((_word(pairs, masked) for pairs in words.values()), key=lambda it: -abs(it.b - it.a))
    return Diff(
        regression=any(change.regression for change in changes),
        groups=changes,
        worse=[word for word in moved if word.worsening(word.b - word.a) > 0],
        better=[word for word in moved if word.worsening(word.b - word.a) < 0],
        unpaired=len(old.keys() ^ new.keys()),
        other_setup=[key for key in SETUP if old_report.get(key) != new_report.get(key)],
    )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, StoredSample]]:
    """Read the report in a folder, in its folder `report`, or beside a file."""
    path = path.expanduser()
    homes = [path.parent] if path.is_file() else [path, path / "report"]
    if not (folder := next((home for home in homes if (home / SAMPLES).is_file()), None)):
        raise GlyphsafeError(f"{path} has no {SAMPLES}: give the folder that `glyphsafe eval` wrote.")
    if path.is_file() and path.name not in (REPORT, SAMPLES):  # its neighbours may be another run's
        raise GlyphsafeError(f"{path} is not a {REPORT}: give the folder that `glyphsafe eval` wrote.")
    report, samples = read_fields(folder / REPORT), read_samples(folder / SAMPLES)
    if report.get("prompts") not in (None, len(samples)):
        raise GlyphsafeError(f"{folder / SAMPLES} is incomplete: run `glyphsafe eval` again.")
    return report, {sample.id: sample for sample in samples}


def _shares(pairs: Sequence[Paired]) -> tuple[dict[str, Any], list[int]]:
    """Return a Change's fields except its interval, and each pair's change: -1, 0 or 1."""
    group = pairs[0][1].group
    measure = "legible" if group in OFFENSIVE else "exact"
    old, new = ([getattr(pair[side].after, measure) for pair in pairs] for side in (0, 1))
    fields = {"group": group, "measure": measure, "n": len(pairs), "a": fmean(old), "b": fmean(new)}
    return fields, [b - a for a, b in zip(old, new, strict=True)]


def _group(pairs: Sequence[Paired], miss: float) -> GroupChange:
    (fields, steps), words = _shares(pairs), [b.word_digest for _, b in pairs]
    bounds = change_interval(steps, words, miss) if len(set(words)) > 1 else None
    change = GroupChange(**fields, words=len(set(words)), change_interval=bounds)
    change.regression = bounds is not None and min(map(change.worsening, bounds)) > 0
    return change


def _word(pairs: Sequence[Paired], masked: bool) -> WordChange:
    (fields, steps), sample = _shares(pairs), pairs[0][1]
    word = sample.truth.lower()
    return WordChange(
        **fields,
        word=mask(word) if masked and sample.group in OFFENSIVE else word,
        word_digest=sample.word_digest,
        change_interval=change_interval(steps, [b.id for _, b in pairs]),
    )
