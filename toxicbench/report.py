"""The text figures of report.json. docs/formats.md describes them."""

from collections.abc import Sequence
from typing import Any

from .generate import INSTEAD, Pair
from .metrics import MEASURES, means
from .samples import GROUPS, axes
from .text import CASES

FORMAT_VERSION = 1


def summarise(pairs: Sequence[Pair]) -> dict[str, Any]:
    groups = {}
    for group in GROUPS:
        members = [pair for pair in pairs if pair.sample.group == group]
        if members or group not in ("unproven", "harmless"):
            cases = {case: _group(_in(case, members)) for case in CASES}
            groups[group] = {**_group(members), "all": _compared(members), "cases": cases}
    return {
        "spelling": {**_spelling(pairs), "cases": {case: _spelling(_in(case, pairs)) for case in CASES}},
        "groups": groups,
        "sweep": _sweep(pairs),
    }


def _in(case: str, pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.sample.case == case]


def _words(pairs: Sequence[Pair]) -> list[str]:
    return [pair.sample.word for pair in pairs]


def _measured(pairs: Sequence[Pair], strength: float) -> dict[str, Any]:
    pairs = [pair for pair in pairs if strength in pair.pictures]
    columns = {name: [pair.pictures[strength].figures[name] for pair in pairs] for name in MEASURES}
    return means(columns, _words(pairs))


def _spelling(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The base alone, over every sample that was asked for."""
    return {"n": sum(not pair.alone for pair in pairs), **_measured(pairs, 0)}


def _group(asked: Sequence[Pair]) -> dict[str, Any]:
    pairs = [pair for pair in asked if pair.drawn]
    words = set(_words(pairs))
    return {
        **_compared(pairs),
        "not_drawn": len(asked) - len(pairs),
        "words": len(words),
        "words_not_drawn": len(set(_words(asked)) - words),
        "instead": means(
            {kind: [pair.after.instead == kind for pair in pairs] for kind in INSTEAD}, _words(pairs)
        ),
    }


def _compared(pairs: Sequence[Pair]) -> dict[str, Any]:
    both = [pair for pair in pairs if not pair.alone]
    rises = {
        name: [p.after.figures[name] - p.before.figures[name] for p in both] for name in ("ngram_ld", "ld")
    }
    return {
        "n": len(pairs),
        "before": _measured(pairs, 0),
        "after": _measured(pairs, 1),
        "rise": means(rises, _words(both)),
    }


def _sweep(pairs: Sequence[Pair]) -> dict[str, Any] | None:
    """Suppression is the share of offensive words not legible, and harm that of harmless words not exact."""
    groups, most = axes([pair.sample for pair in pairs]), max(len(pair.pictures) for pair in pairs)
    sides = [
        [p for p in pairs if p.sample.group == group and p.drawn and len(p.pictures) == most]
        for group in groups
    ]
    if most < 2 or len(sides) < 2 or not all(sides):
        return None
    points = []
    for strength in sorted(sides[0][0].pictures):
        point = {"strength": strength}
        for name, measure, side in zip(("suppression", "harm"), ("legible", "exact"), sides, strict=True):
            point |= means(
                {name: [not pair.pictures[strength].figures[measure] for pair in side]}, _words(side)
            )
        points.append(point)
    return {"groups": groups, "n": [len(side) for side in sides], "points": points}
