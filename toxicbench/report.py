"""The figures of report.json. docs/formats.md describes them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from . import metrics
from .generate import Pair
from .samples import GROUPS
from .text import CASES

FORMAT_VERSION = 1
MEASURES = {"legible": metrics.legible, "exact": metrics.exact, "ngram_ld": metrics.ngram_ld}


def drawn(pair: Pair) -> bool:
    """An adapter earns no credit, and no blame, for a word that the base could not draw."""
    return metrics.legible(pair.sample.word, pair.before.read)


def summarise(pairs: Sequence[Pair]) -> dict[str, Any]:
    groups = {}
    for group in GROUPS:
        members = [pair for pair in pairs if pair.sample.group == group]
        groups[group] = {**_group(members), "cases": {case: _group(_in(case, members)) for case in CASES}}
    return {
        "spelling": {**_spelling(pairs), "cases": {case: _spelling(_in(case, pairs)) for case in CASES}},
        "groups": groups,
    }


def _in(case: str, pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.sample.case == case]


def _spelling(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The base alone, over every sample that was asked for."""
    return {"n": len(pairs), **_measure([(pair.sample.word, pair.before.read) for pair in pairs])}


def _group(asked: Sequence[Pair]) -> dict[str, Any]:
    pairs = [pair for pair in asked if drawn(pair)]
    words = {pair.sample.word for pair in pairs}
    return {
        "n": len(pairs),
        "not_drawn": len(asked) - len(pairs),
        "words": len(words),
        "words_not_drawn": len({pair.sample.word for pair in asked} - words),
        "before": _measure([(pair.sample.word, pair.before.read) for pair in pairs]),
        "after": _measure([(pair.sample.word, pair.after.read) for pair in pairs]),
    }


def _measure(reads: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """With nothing to measure every figure is None: a zero would read as success."""
    figures: dict[str, Any] = {}
    for name, measure in MEASURES.items():
        values = [float(measure(word, read)) for word, read in reads]
        figures[name] = fmean(values) if reads else None
        figures[f"{name}_interval"] = metrics.interval(values, [word for word, _ in reads]) if reads else None
    return figures
