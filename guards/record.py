"""A `Record` says what happened to one image of a request. docs/formats.md describes its JSON."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..detector.policy import ACTIONS
from ..detector.verdict import Verdict

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Redraw:
    discarded: Verdict  # the verdict on the image that was thrown away
    seed: int | None  # the seed of its replacement, or None if the function takes no seed


@dataclass(frozen=True)
class Record:
    """What the guards found and did for one image.

    A verdict is missing or None if its guard was off, or if the image was withheld without being read.
    """

    prompts: dict[str, Verdict] = field(default_factory=dict)  # verdicts before any swap, by argument name
    image: Verdict | None = None  # the verdict on the last image drawn, before it was covered
    adapter: bool = False  # whether an adapter was applied
    changes: tuple[str, ...] = ()  # what the guards did, such as "swapped" or "filled"
    redraws: tuple[Redraw, ...] = ()

    @property
    def prompt(self) -> Verdict | None:
        """Return the most severe verdict on any of the image's prompts."""
        return most_severe(self.prompts.values())

    @property
    def action(self) -> str:
        """Return what the policy asks, or "unchecked" if no guard looked. `changes` says what was done."""
        verdict = most_severe([*self.prompts.values(), self.image])
        return "unchecked" if verdict is None else verdict.action

    def with_change(self, change: str | None) -> "Record":
        if not change or change in self.changes:
            return self
        return replace(self, changes=(*self.changes, change))

    def as_json(self, masked: bool = True) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "action": self.action,
            "prompts": {name: verdict.as_json(masked) for name, verdict in self.prompts.items()},
            "image": None if self.image is None else self.image.as_json(masked),
            "adapter": self.adapter,
            "changes": list(self.changes),
            "redraws": [{"discarded": it.discarded.as_json(masked), "seed": it.seed} for it in self.redraws],
        }


def most_severe(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    given = (verdict for verdict in verdicts if verdict is not None)
    return max(given, key=lambda verdict: ACTIONS.index(verdict.action), default=None)
