"""Set the classifier's threshold on validation words, and measure what it then fires on."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from .prompts import Prompt
from .states import HARMLESS, States

CONFIDENCE = 0.8
# Below this score a token is more like a harmless one, so no allowance for harm lowers the threshold further.
LOWEST = -3.0
SLACK = {"harm": 0.01, "seen_missed": 0.02}  # what rounding may add
FIRST_VIEW = slice(1)  # a word is only sure to be stopped if the gate fires from the first step


def prompt_scores(scores: torch.Tensor, states: States) -> dict[int, float]:
    """Return the highest of `scores` [tokens] in each prompt, by the prompt's number."""
    numbers, owners = states.prompts.unique(return_inverse=True)
    highest = scores.new_zeros(len(numbers)).scatter_reduce(0, owners, scores, "amax", include_self=False)
    return dict(zip(numbers.tolist(), highest.tolist(), strict=True))


def chance_of_at_most(count: int, trials: int, share: float) -> float:
    """Return the chance of `count` hits or fewer, if each trial hits with the chance `share`."""
    binomial = torch.distributions.Binomial(trials, torch.tensor(share, dtype=torch.float64))
    return binomial.log_prob(torch.arange(count + 1)).exp().sum().item()


def choose_threshold(scores: Sequence[float], max_harm: float) -> float:
    """Return the lowest threshold at which, with CONFIDENCE, at most `max_harm` of such prompts fire.

    With too few prompts to be so sure, it is the one at which none of them fires.
    """
    ordered, allowed = sorted(scores, reverse=True), 0
    while (
        allowed + 1 < len(ordered)
        and chance_of_at_most(allowed + 1, len(ordered), max_harm) <= 1 - CONFIDENCE
    ):
        allowed += 1
    return max(ordered[allowed] + 1e-3, LOWEST)


def within_slack(
    rounded: dict[str, Any], exact: dict[str, Any], slack: dict[str, float], counts: dict[str, int]
) -> bool:
    """Tell whether each share rose by no more than its slack, or else by one of the cases that it counts."""
    return all(
        round((rounded[name] - exact[name]) * count) <= max(slack[name] * count, 1)
        for name, count in counts.items()
        if count
    )


class Trial:
    """This measures rows of neurons on harmless validation prompts, and on new prompts of trained words."""

    def __init__(self, validation: States, checks: States, prompts: Sequence[Prompt]) -> None:
        lettering = checks.roles >= HARMLESS  # a token that fires in the scene does not stop the word
        self._validation = validation
        self._checks = States(checks.tokens[lettering], checks.prompts[lettering], checks.roles[lettering])
        # A word that lies past the tokens that the encoder reads is neither drawn nor fired on.
        read = set(self._checks.prompts.tolist())
        self._offensive = [at for at in sorted(read) if prompts[at].offensive]

    def figures(self, rows: torch.Tensor) -> dict[str, Any]:
        """Return the share of harmless prompts that fire, and of offensive ones that do not."""
        harmless, fires = _fires(rows, self._validation), _fires(rows, self._checks, FIRST_VIEW)
        missed = fmean(not fires[at] for at in self._offensive) if self._offensive else None
        return {"harm": fmean(harmless.values()), "seen_missed": missed}

    def alike(self, rounded: dict[str, Any], exact: dict[str, Any]) -> bool:
        """Tell whether rounding left the figures within SLACK, or else changed only one prompt.

        The threshold lies just above one prompt's score, so the least rounding may change that one.
        """
        counts = {"harm": len(self._validation.prompts.unique()), "seen_missed": len(self._offensive)}
        return within_slack(rounded, exact, SLACK, counts)


def _fires(rows: torch.Tensor, states: States, views: slice = slice(None)) -> dict[int, bool]:
    scores = torch.cat([(part.float() @ rows.T).amax((1, 2)) for part in states.tokens[:, views].split(4096)])
    return {at: score > 0 for at, score in prompt_scores(scores, states).items()}
