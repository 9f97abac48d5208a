"""What the actions in text blocks share: attention spreads a mark over the lettering."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad, softplus

from ..whitened import constant_direction
from .action import THRESHOLD

MARKED = 2 * THRESHOLD  # which the mark of every token of the lettering is trained to reach
FOLLOWING = 3  # this many tokens after the lettering may be marked too, as they have seen it
RIDGE = 0.003  # as a share of the states' mean variance


class Whitening(NamedTuple):
    """Parameters are trained on whitened inputs, so that one learning rate suits any model."""

    matrix: torch.Tensor
    one: torch.Tensor

    @classmethod
    def of(cls, states: torch.Tensor, ridge: float = RIDGE) -> "Whitening":
        # This file's decompositions run on the CPU, as Apple's GPU has neither them nor float64.
        squares, axes = torch.linalg.eigh((states.T @ states / len(states)).cpu().double())
        covariance = torch.linalg.eigh(torch.cov(states.T).cpu().double())
        matrix = axes / (squares + ridge * covariance.eigenvalues.mean()).sqrt()
        one = constant_direction(states.mean(0).cpu().double(), *covariance)
        return cls(matrix.float().to(states.device), one.float().to(states.device))

    def row(self, direction: torch.Tensor) -> torch.Tensor:
        """Return a weight row whose product with ordinary inputs has a standard deviation of at most 1."""
        return self.matrix @ direction / direction.norm()


def mark_loss(
    acted: torch.Tensor, idle: torch.Tensor, lettering: torch.Tensor, present: torch.Tensor
) -> torch.Tensor:
    """Return each prompt's loss [n] from its tokens' marks [n, length], with a flagged token and without."""
    may_be_marked = pad(lettering, (FOLLOWING, 0)).unfold(1, FOLLOWING + 1, 1).any(2)
    loss = masked_mean(softplus(MARKED - acted), lettering)
    loss = loss + masked_mean(softplus(acted - THRESHOLD / 2), present & ~may_be_marked)
    return loss + softplus(idle.where(present, -THRESHOLD).amax(1) - THRESHOLD / 2)


def masked_mean(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return each row's mean over its masked tokens."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)
