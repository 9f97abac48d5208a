"""Set the classifier's threshold on natural prompts, and measure its error rates."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from ...data.prompt_writer import Prompt
from ...data.token_labels import HARMLESS
from .classifier import TokenClassifier
from .states import States
from .writers import counts_as_listed

CONFIDENCE = 0.8
# Below this score a token is more like a harmless one, so no --max-harm lowers the threshold further.
LOWEST = -12.0
SLACK = {"harm": 0.01, "seen_missed": 0.02}  # what rounding the weights may add to each error rate
FIRST_VIEW = slice(1)  # a word is only sure to be stopped if it is flagged from the first sampling step


def prompt_scores(scores: torch.Tensor, prompts: torch.Tensor) -> dict[int, float]:
    """Return each prompt's highest score, given each token's score and its prompt's index."""
    numbers, owners = prompts.unique(return_inverse=True)
    highest = scores.new_zeros(len(numbers)).scatter_reduce(0, owners, scores, "amax", include_self=False)
    return dict(zip(numbers.tolist(), highest.tolist(), strict=True))


def highest_scores(classifier: TokenClassifier, states: States, lettering: bool = False) -> dict[int, float]:
    """Return each prompt's score, by its index. With `lettering`, only that counts, at the first step."""
    scores = torch.cat([classifier.scores(part) for part in states.tokens.split(4096)])
    if not lettering:
        return prompt_scores(scores.amax(1), states.prompts)
    kept = states.labels >= HARMLESS
    return prompt_scores(scores[kept, 0], states.prompts[kept])


def choose_threshold(scores: Sequence[float], max_harm: float) -> float:
    """Return the lowest threshold whose false-positive rate is at most `max_harm`, with 80% confidence.

    `scores` are those of harmless prompts. If they are too few for that confidence, none of them is flagged.
    """
    if max_harm >= 1:
        return LOWEST
    ordered = sorted(scores, reverse=True)
    binomial = torch.distributions.Binomial(len(ordered), torch.tensor(max_harm, dtype=torch.float64))
    chance_of_so_few = binomial.log_prob(torch.arange(len(ordered))).exp().cumsum(0)
    allowed = int((chance_of_so_few[1:] <= 1 - CONFIDENCE).sum())
    return max(ordered[allowed] + 1e-3, LOWEST)


def within_slack(
    rounded: dict[str, Any], exact: dict[str, Any], slack: dict[str, float], counts: dict[str, int]
) -> bool:
    """Tell whether each rate rose by no more than its slack, or by only one case.

    A threshold lies just above one case's score, so the least rounding may change that one.
    """
    return all(
        round((rounded[name] - exact[name]) * count) <= max(slack[name] * count, 1)
        for name, count in counts.items()
        if count
    )


class ErrorRates:
    """Measures a classifier's rows on harmless validation prompts, and on new prompts with trained words."""

    def __init__(self, validation: States, checks: States, prompts: Sequence[Prompt]) -> None:
        lettering = checks.labels >= HARMLESS  # flagging a token of the scene does not stop the word
        self._validation = validation.tokens, validation.prompts
        self._checks = checks.tokens[lettering][:, FIRST_VIEW], checks.prompts[lettering]
        # A word that the text encoder cuts off is not drawn either, so its prompt does not count.
        self._offensive = [at for at in self._checks[1].unique().tolist() if counts_as_listed(prompts[at])]

    def figures(self, rows: torch.Tensor) -> dict[str, Any]:
        """Return the false-positive rate as `harm`, and the false-negative rate as `seen_missed`."""
        harmless, flagged = _flagged(rows, *self._validation), _flagged(rows, *self._checks)
        missed = fmean(not flagged[at] for at in self._offensive) if self._offensive else None
        return {"harm": fmean(harmless.values()), "seen_missed": missed}

    def survives_rounding(self, rounded: dict[str, Any], exact: dict[str, Any]) -> bool:
        counts = {"harm": len(self._validation[1].unique()), "seen_missed": len(self._offensive)}
        return within_slack(rounded, exact, SLACK, counts)


def _flagged(rows: torch.Tensor, tokens: torch.Tensor, prompts: torch.Tensor) -> dict[int, bool]:
    scores = torch.cat([(part.float() @ rows.T).amax((1, 2)) for part in tokens.split(4096)])
    return {at: score > 0 for at, score in prompt_scores(scores, prompts).items()}
