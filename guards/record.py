"""A `Record` says what happened to one image of a request. docs/formats.md describes its JSON."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..detector.categories import ACTIONS
from ..detector.verdict import Verdict

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Redraw:
    discarded: Verdict  # on the picture that was thrown away
    seed: int | None  # of the next one, or None if the function takes no seed


@dataclass(frozen=True)
class Record:
    """A verdict that is missing or None was not asked for: there was no guard, or no picture to keep."""

    prompts: dict[str, Verdict] = field(default_factory=dict)  # as they were given, by their arguments' names
    image: Verdict | None = None  # on the last picture drawn, before it was covered
    adapter: bool = False
    changes: tuple[str, ...] = ()
    redraws: tuple[Redraw, ...] = ()

    @property
    def prompt(self) -> Verdict | None:
        """Return the gravest verdict on any of the image's prompts."""
        return gravest(self.prompts.values())

    @property
    def action(self) -> str:
        """Return what the policy asks, or "unchecked" if no guard looked. `changes` says what was done."""
        verdict = gravest([*self.prompts.values(), self.image])
        return "unchecked" if verdict is None else verdict.action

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


def gravest(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    given = (verdict for verdict in verdicts if verdict is not None)
    return max(given, key=lambda verdict: ACTIONS.index(verdict.action), default=None)
