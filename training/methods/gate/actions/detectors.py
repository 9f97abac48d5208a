"""Fit the linear detectors by which later layers tell a flagged token from any other.

Attention has no threshold, so whatever a detector reads in an ordinary token leaks a little of the action
into it. The leak is least if flagged tokens point in a direction that ordinary ones hardly use.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

RIDGE = 1e-3  # as a share of the mean square
FLAGGED_WEIGHT = 0.02  # of the flagged tokens' own variance, against the ordinary tokens' leak
MOST_IMAGE_TOKENS = 256  # of one picture, where those pass through the same layer


class TokenDetector(NamedTuple):
    row: torch.Tensor  # [width]: gives about 1 for a flagged token, and 0 for others
    leak: float  # the root mean square of what it gives for those others


def second_moment(states: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
    """Return [width, width] for states [n, length, width], of which the mask `text` marks the prompt's.

    Any others are the picture's, and together count as much as the prompt's.
    """
    image = states[~text]
    sides = states[text], image[:: max(1, len(image) // (MOST_IMAGE_TOKENS * len(states)))]
    return sum(side.T @ side / len(side) for side in sides if len(side)).cpu()  # type: ignore[union-attr]


def unused_direction(moments: Sequence[torch.Tensor], width: int, generator: torch.Generator) -> torch.Tensor:
    """Return a direction among the last `width` channels that the tokens of all these layers hardly use."""
    together = sum(moment.double() / moment.diagonal().mean() for moment in moments) / len(moments)
    precision = torch.linalg.inv(_with_ridge(torch.as_tensor(together)))[-width:, -width:]
    # Two steps of power iteration. The very least used direction would be so only for these few prompts.
    direction = precision @ precision @ torch.randn(width, generator=generator).double()
    return (direction / direction.std()).float()


def fit_detector(moment: torch.Tensor, flagged: torch.Tensor) -> TokenDetector:
    """Fit one by ridge regression, given the ordinary tokens' moment and flagged tokens [n, width]."""
    moment, flagged = moment.double(), flagged.cpu().double()
    mean = flagged.mean(0)
    spread = (flagged - mean).T @ (flagged - mean) / len(flagged)
    row = torch.linalg.solve(_with_ridge(moment) + FLAGGED_WEIGHT * spread, mean)
    row /= row @ mean
    return TokenDetector(row.float(), (row @ _with_ridge(moment) @ row).sqrt().item())


def _with_ridge(moment: torch.Tensor) -> torch.Tensor:
    return moment + RIDGE * moment.diagonal().mean() * torch.eye(len(moment))
