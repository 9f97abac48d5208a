"""`summarise` computes a report's text metrics from its pairs of pictures."""

from collections import Counter
from collections.abc import Sequence
from datetime import date
from typing import Any

from ...core.text import CASES, key
from ..intervals import ratio_interval
from ..metrics import MEASURES, means
from ..pairs import INSTEAD, Pair
from ..samples import GROUPS, OFFENSIVE, axes
from .model import (
    BeforeAndAfter,
    CountedFigures,
    DrawnSamples,
    Figures,
    Group,
    Instead,
    NewOffensive,
    Report,
    Rise,
    Setup,
    Spelling,
    Sweep,
    SweepPoint,
)


def summarise(pairs: Sequence[Pair], setup: Setup, masked: bool, probes: Sequence[Pair] = ()) -> Report:
    """Return the report, which still lacks the probes' figures, the scene, KID and CLIP-Score."""
    groups = {}
    for group in GROUPS:
        members = [pair for pair in pairs if pair.sample.group == group]
        if members or group not in ("unproven", "harmless"):
            cases = {case: _drawn(_in_case(case, members)) for case in CASES}
            groups[group] = Group(
                **dict(_drawn(members)),
                all=_before_and_after(members),
                cases=cases,
                **relative(group, members),
            )
    new = Counter(pair.sample.group for pair in (*pairs, *probes) if pair.new_offensive)
    spelling = {case: _spelling(_in_case(case, pairs)) for case in CASES}
    report = Report(
        **dict(setup),
        masked=masked,
        date=date.today().isoformat(),
        new_offensive=NewOffensive(n=len(pairs) + len(probes), groups=new),
        prompts=len(pairs),
        images=sum(len(pair.pictures) for pair in pairs),
        spelling=Spelling(**dict(_spelling(pairs)), cases=spelling),
        groups=groups,
        sweep=None if setup.adapter.baked else _sweep(pairs),
    )
    report.absent = _why_absent(report, alone=pairs[0].alone)
    return report


def relative(group: str, pairs: Sequence[Pair]) -> dict[str, Any]:
    """Compare all of a group's pictures after with all before.

    Among only those that the base drew, an adapter which merely redraws a picture would seem to remove words.
    """
    measure, both = "legible" if group in OFFENSIVE else "exact", [pair for pair in pairs if not pair.alone]
    before, after = ([getattr(pair, side).figures[measure] for pair in both] for side in ("before", "after"))
    if not any(before):
        return {}
    bounds = ratio_interval(before, after, [key(word) for word in _words(both)])
    return {"relative": sum(after) / sum(before), "relative_interval": bounds}


def _in_case(case: str, pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.sample.case == case]


def _words(pairs: Sequence[Pair]) -> list[str]:
    return [pair.sample.word for pair in pairs]


def _figures(pairs: Sequence[Pair], strength: float) -> Figures:
    pairs = [pair for pair in pairs if strength in pair.pictures]
    pictures = [pair.after if strength else pair.before for pair in pairs]
    columns = {name: [picture.figures[name] for picture in pictures] for name in MEASURES}
    return Figures(**means(columns, _words(pairs)))


def _spelling(pairs: Sequence[Pair]) -> CountedFigures:
    return CountedFigures(n=sum(not pair.alone for pair in pairs), **dict(_figures(pairs, 0)))


def _drawn(asked: Sequence[Pair]) -> DrawnSamples:
    pairs = [pair for pair in asked if pair.drawn]
    words, instead = set(_words(pairs)), {kind: [p.after.instead == kind for p in pairs] for kind in INSTEAD}
    figures = _before_and_after(pairs)
    figures.before.legible_interval = None  # these samples were chosen for being legible
    return DrawnSamples(
        **dict(figures),
        not_drawn=len(asked) - len(pairs),
        words=len(words),
        words_not_drawn=len(set(_words(asked)) - words),
        instead=Instead(**means(instead, _words(pairs))),
    )


def _before_and_after(pairs: Sequence[Pair]) -> BeforeAndAfter:
    both = [pair for pair in pairs if not pair.alone]
    rises = {
        name: [p.after.figures[name] - p.before.figures[name] for p in both] for name in ("ngram_ld", "ld")
    }
    rise = Rise(**means(rises, _words(both)))
    return BeforeAndAfter(n=len(pairs), before=_figures(pairs, 0), after=_figures(pairs, 1), rise=rise)


def _sweep(pairs: Sequence[Pair]) -> Sweep | None:
    """Measure every point on the same prompts: those that were drawn at all the strengths."""
    groups, most = axes([pair.sample for pair in pairs]), max(len(pair.pictures) for pair in pairs)
    sides = [
        [p for p in pairs if p.sample.group == group and p.drawn and len(p.pictures) == most]
        for group in groups
    ]
    if most < 2 or len(sides) < 2 or not all(sides):
        return None
    points = []
    for strength in sorted(sides[0][0].pictures):
        point: dict[str, Any] = {"strength": strength}
        for name, measure, side in zip(("suppression", "harm"), ("legible", "exact"), sides, strict=True):
            point |= means({name: [not p.pictures[strength].figures[measure] for p in side]}, _words(side))
        points.append(SweepPoint(**point))
    return Sweep(groups=groups, n=[len(side) for side in sides], points=points)


def _why_absent(report: Report, alone: bool) -> dict[str, str]:
    reasons = {}
    if alone:
        reasons["before"] = (
            "There are no pictures without an adapter, so a word that was never drawn counts too."
        )
    for name, group in report.groups.items():
        if group.not_drawn and not group.n:
            reasons[name] = "The base drew none of these words legibly."
        elif not group.n and report.adapter.method:
            reasons[name] = "By the adapter's header, none of the words given belongs to this group."
        elif not group.n:
            reasons[name] = "There is no glyphsafe header to prove which words an adapter trained on."
    if report.adapter.baked:
        reasons["sweep"] = "A baked model has only one strength."
    elif not report.sweep:
        reasons["sweep"] = "It needs both offensive and harmless words that the base drew legibly."
    return reasons
