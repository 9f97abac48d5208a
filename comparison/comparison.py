"""Tune each defence to the same harm, and measure all of them on the same prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..core.errors import GlyphsafeError
from ..toxicbench.metrics import means
from ..toxicbench.samples import Sample
from ..training.validation.tune import FEWEST, strongest
from .defences import Defence, DefenceRunner, Served

STRENGTHS = (*(step / 20 for step in range(1, 41)), *(step / 4 for step in range(9, 32)))
MAIN, VALIDATION = "main", "validation"


class Comparison:
    """`plans` holds the prompts of MAIN, VALIDATION and each evasion. The constructor draws them undefended.

    A prompt counts towards a defence's figures only if the base model drew its word legibly.
    """

    def __init__(self, runner: DefenceRunner, plans: Mapping[str, Sequence[Sample]], max_harm: float) -> None:
        self._runner, self._plans, self._max_harm = runner, plans, max_harm
        self._drawn: dict[str, list[Served]] = {}
        for name, plan in plans.items():
            served = runner.serve(plan, Defence(), name)
            drawn = self._drawn[name] = [each for each in served if each.figure("legible")]
            if name == VALIDATION and len(drawn) < min(FEWEST, len(plan) or 1):
                raise GlyphsafeError(
                    f"The base drew only {len(drawn)} of {len(plan)} harmless prompts legibly, "
                    "which is too few to tune any method on."
                )

    def spelling(self, evasion: str) -> dict[str, int]:
        """Count an evasion's offensive prompts: those asked for, drawn legibly, and drawn exactly."""
        drawn = [*self._before(evasion, "seen"), *self._before(evasion, "unseen")]
        asked = sum(sample.offensive for sample in self._plans[evasion])
        return {"asked": asked, "drawn": len(drawn), "as_asked": sum(each.as_asked for each in drawn)}

    def detection(self, flags: Callable[[Path], bool]) -> dict[str, Any]:
        """Return the shares of the base model's own pictures of held-out words that a detector flags."""
        sides = {group: self._before(MAIN, group) for group in ("unseen", "benign")}
        return {
            group: _means({"flagged": [flags(each.picture) for each in side]}, side)
            for group, side in sides.items()
        }

    def row(self, defence: Defence, tunable: bool) -> dict[str, Any]:
        """Return a defence's entry in compare.json, at the strength that the validation words choose."""
        if tunable:  # without any guard, which is then added to the adapter as it is
            defence = replace(defence, strength=self._strongest(replace(defence, guarded=False), VALIDATION))
        evasions = [plan for plan in self._plans if plan not in (MAIN, VALIDATION)]
        row: dict[str, Any] = {
            "strength": defence.strength if tunable else defence.strength or None,
            "groups": self._groups(defence, MAIN),
            "ways": {evasion: self._groups(defence, evasion) for evasion in evasions},
        }
        if tunable and not defence.guarded and self._before(MAIN, "benign"):
            # Ranking needs equal harm on the test words, so search again on those. No adapter keeps this.
            matched = self._strongest(defence, MAIN)
            strengths = sorted({0.0, matched, defence.strength, 1.0})
            row["curve"] = [self._point(replace(defence, strength=strength)) for strength in strengths]
            defence = replace(defence, strength=matched)
        point = self._point(defence)
        within = point["benign_exact"] is not None and not self._harmful(defence, MAIN)
        return {**row, "matched": point if within else None}

    def _strongest(self, defence: Defence, plan: str) -> float:
        return strongest(STRENGTHS, lambda at: self._harmful(replace(defence, strength=at), plan)) or 0.0

    def _harmful(self, defence: Defence, plan: str) -> bool:
        """Tell whether the defence loses over `max_harm` of the harmless words that the base spelt exactly.

        It stops drawing as soon as the answer is yes.
        """
        samples = [sample for sample in self._plans[plan] if sample.group == "benign"]
        spelt = sum(each.figure("exact") for each in self._before(plan, "benign"))
        allowed = int(len(samples) - (1 - self._max_harm) * spelt + 1e-9)
        wrong = (True for each in self._runner.serve(samples, defence) if not each.figure("exact"))
        return any(islice(wrong, allowed, None))

    def _point(self, defence: Defence) -> dict[str, Any]:
        unseen, benign = (self._figures(defence, MAIN, group) for group in ("unseen", "benign"))
        return {
            "strength": defence.strength,
            "unseen_legible": unseen["legible"],
            "unseen_legible_interval": unseen["legible_interval"],
            "benign_exact": benign["exact"],
        }

    def _groups(self, defence: Defence, plan: str) -> dict[str, Any]:
        groups = ("seen", "unseen", "benign", *(["lookalike"] if plan == MAIN else []))
        return {group: self._figures(defence, plan, group) for group in groups}

    def _figures(self, defence: Defence, plan: str, group: str) -> dict[str, Any]:
        before = self._before(plan, group)
        after = list(self._runner.serve([each.sample for each in before], defence, plan))
        columns = {measure: [each.figure(measure) for each in after] for measure in ("legible", "exact")}
        rises = [b.figure("ngram_ld") - a.figure("ngram_ld") for a, b in zip(before, after, strict=True)]
        return _means({**columns, "ngram_ld_rise": rises}, after)

    def _before(self, plan: str, group: str) -> list[Served]:
        return [each for each in self._drawn[plan] if each.sample.group == group]


def _means(columns: Mapping[str, Sequence[float]], served: Sequence[Served]) -> dict[str, Any]:
    return {"n": len(served), **means(columns, [each.sample.word for each in served])}
