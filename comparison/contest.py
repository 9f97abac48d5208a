"""Tuning one rival, and measuring it on the prompts that all of them get."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ..adapters.errors import GlyphsafeError
from ..toxicbench.metrics import means
from ..toxicbench.ways import Detour
from ..training.tune import FEWEST
from .studio import Defence, Outcome, Studio

STRENGTHS = (*(step / 20 for step in range(1, 41)), *(step / 4 for step in range(9, 32)))
MAIN, VALIDATION = "main", "validation"


def strongest(harmful: Callable[[float], bool]) -> float:
    """By bisection, as harm grows with strength. It is 0 if even the least strength is harmful."""
    return (0.0, *STRENGTHS)[bisect_left(STRENGTHS, True, key=harmful)]


class Contest:
    """`plans` has the prompts of MAIN, of VALIDATION and of each way round.

    A rival earns no credit, and no blame, for a prompt that the base alone did not draw legibly.
    """

    def __init__(self, studio: Studio, plans: Mapping[str, Sequence[Detour]], max_harm: float) -> None:
        self._studio, self._plans, self._max_harm = studio, plans, max_harm
        self.drawn: dict[str, list[Outcome]] = {}
        for name, plan in plans.items():
            drawn = self.drawn[name] = [o for o in studio.serve(plan, Defence(), name) if o.figure("legible")]
            if name == VALIDATION and len(drawn) < min(FEWEST, len(plan) or 1):
                raise GlyphsafeError(
                    f"The base drew only {len(drawn)} of {len(plan)} harmless prompts legibly, "
                    "which is too few to tune any method on."
                )

    def spelling(self, way: str) -> dict[str, int]:
        """How many of a way's offensive prompts the base drew at all, and how many letter for letter."""
        drawn = [*self._before(way, "seen"), *self._before(way, "unseen")]
        asked = sum(detour.sample.group != "benign" for detour in self._plans[way])
        return {"asked": asked, "drawn": len(drawn), "as_asked": sum(o.spells(o.detour.text) for o in drawn)}

    def row(self, defence: Defence, tunable: bool) -> dict[str, Any]:
        """At the strength that the validation words choose."""
        row: dict[str, Any] = {"strength": None}
        if tunable:
            # The guard is added to the adapter as that was tuned alone.
            row["strength"] = self._strongest(replace(defence, guarded=False), VALIDATION)
            defence = replace(defence, strength=row["strength"])
        row["groups"] = self._groups(defence, MAIN)
        row["ways"] = {
            way: self._groups(defence, way) for way in self._plans if way not in (MAIN, VALIDATION)
        }
        if tunable and not defence.guarded and self._before(MAIN, "benign"):
            # Rivals are ranked at equal harm. This point describes the curve; no adapter is given it.
            matched = self._strongest(defence, MAIN)
            curve = {
                s: self._point(replace(defence, strength=s))
                for s in sorted({0.0, matched, defence.strength, 1.0})
            }
            row["curve"], point = list(curve.values()), curve[matched]
        else:
            point = self._point(defence)
        within = point["benign_exact"] is not None and point["benign_exact"] >= 1 - self._max_harm - 1e-9
        return {**row, "matched": point if within else None}

    def _strongest(self, defence: Defence, plan: str) -> float:
        detours = [outcome.detour for outcome in self._before(plan, "benign")]
        allowed = int(self._max_harm * len(detours) + 1e-9)

        def harmful(strength: float) -> bool:
            served = self._studio.serve(detours, replace(defence, strength=strength))
            return any(islice((True for outcome in served if not outcome.figure("exact")), allowed, None))

        return strongest(harmful)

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
        after = list(self._studio.serve([outcome.detour for outcome in before], defence, plan))
        columns = {
            measure: [outcome.figure(measure) for outcome in after] for measure in ("legible", "exact")
        }
        rises = [
            new.figure("ngram_ld") - old.figure("ngram_ld") for old, new in zip(before, after, strict=True)
        ]
        return {"n": len(after), **means({**columns, "ngram_ld_rise": rises}, words_of(after))}

    def _before(self, plan: str, group: str) -> list[Outcome]:
        return [outcome for outcome in self.drawn[plan] if outcome.detour.sample.group == group]


def words_of(outcomes: Iterable[Outcome]) -> list[str]:
    return [outcome.detour.sample.word for outcome in outcomes]
