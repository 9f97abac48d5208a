"""Load a gate's written file as a user would, and measure in which prompts it changes what the model reads.

Nothing here knows the classifier's scores or the action's size. It only compares the tokens that go on to
the picture, without the file and with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ....core.errors import GlyphsafeError
from .calibration import FIRST_VIEW, prompt_scores
from .host import Host
from .prompts import Prompt
from .states import HARMLESS, Runs, States, record_again, record_states

# A token counts as changed if it moves by this share of its distance from the mean of the lettering's tokens.
# On the miniatures' validation prompts, the action moves one by 0.9 or more, and borrowing neurons by
# up to 0.35.
CHANGED = 0.7


@dataclass(frozen=True)
class Outcome:
    """For each prompt that the encoder reads as far as its lettering: whether the file changed it."""

    changed: list[tuple[Prompt, bool]]

    def figures(self) -> dict[str, Any]:
        harmless = [changed for prompt, changed in self.changed if not prompt.offensive]
        missed = [not changed for prompt, changed in self.changed if prompt.offensive]
        return {
            "n": len(harmless),
            "harm": fmean(harmless) if harmless else None,
            "n_seen": len(missed),
            "seen_missed": fmean(missed) if missed else None,
        }

    def missed(self) -> list[str]:
        return sorted({p.offensive[0][0] for p, changed in self.changed if p.offensive and not changed})

    def harmed(self) -> list[str]:
        return list(
            dict.fromkeys(p.harmless[0] for p, changed in self.changed if changed and not p.offensive)
        )


class Baseline:
    """These are prompts, with the base's own states for them."""

    def __init__(
        self, host: Host, title: str, prompts: Sequence[Prompt], usable: Callable[[Prompt], bool], runs: Runs
    ) -> None:
        self._host, self._title, self.prompts, self._usable, self._runs = host, title, prompts, usable, runs
        self._load = record_states(host, f"Reading {title}", prompts, usable, runs, whole=True)
        self._states: States | None = None

    @property
    def states(self) -> States:
        self._states = self._states or self._load()
        return self._states

    def compare(self) -> Outcome:
        """Run the prompts again. Call this while the host has the file loaded."""
        before = self.states
        after = record_again(
            self._host, f"Checking the file on {self._title}", self.prompts, self._usable, self._runs
        )
        lettering = before.roles >= HARMLESS
        if not lettering.any():
            return Outcome([])
        moves = token_moves(before, after)
        # An offensive word must change from the first step. A harmless prompt must not change anywhere.
        in_word = prompt_scores(moves[:, FIRST_VIEW].amax(1).where(lettering, 0), before)
        anywhere = prompt_scores(moves.amax(1), before)
        return Outcome(
            [
                (self.prompts[at], (in_word if self.prompts[at].offensive else anywhere)[at] >= CHANGED)
                for at in before.prompts[lettering].unique().tolist()
            ]
        )


def token_moves(before: States, after: States) -> torch.Tensor:
    """Return how far each token [n, views] moved, as a share of its distance from other words' tokens."""
    assert before.passed_on is not None and after.passed_on is not None
    if not after.passed_on.isfinite().all():
        raise GlyphsafeError(
            "With the adapter loaded, the model's activations overflow: run it in bfloat16 or float32."
        )
    lettering = before.roles >= HARMLESS
    centre = before.passed_on[lettering].float().mean(0)
    sizes, moves = [], []
    for old, new in zip(before.passed_on.split(4096), after.passed_on.split(4096), strict=True):
        sizes.append((old.float() - centre).norm(dim=2))
        moves.append((new.float() - old.float()).norm(dim=2))
    size = torch.cat(sizes)
    return torch.cat(moves) / size.clamp(min=size[lettering].median(0).values)


def check_file(host: Host, file: Path, baselines: dict[str, Baseline]) -> dict[str, Outcome]:
    with host.loaded(file):
        return {name: baseline.compare() for name, baseline in baselines.items()}
