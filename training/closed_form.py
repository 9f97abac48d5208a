"""solve's mathematics, in plain torch: it needs no pipeline, no peft and no gradient.

A token x that the text encoder gave is to become x + x D. D is the ridge regression that moves offensive
words' tokens to their targets and leaves harmless tokens where they are:

    G = mean(x'x) over offensive tokens + keep_weight * mean(x'x) over harmless ones + ridge
    D = inverse(G) mean(x'(target - x))
"""

from collections.abc import Mapping

import torch

RIDGE = 1e-3  # of the mean diagonal of the harmless moment


class Moment:
    """The running mean of left' right over tokens, so that no token has to be kept."""

    def __init__(self) -> None:
        self.total, self.count = torch.zeros(()), torch.zeros(())

    def add(self, left: torch.Tensor, right: torch.Tensor) -> None:
        """`left` is [tokens, a] and `right` [tokens, b]."""
        self.total = self.total + (left.float().T @ right.float()).cpu()
        self.count = self.count + len(left)

    def mean(self) -> torch.Tensor:
        return self.total / self.count.clamp(min=1)


def solve_layers(
    weights: Mapping[str, torch.Tensor],
    offensive: torch.Tensor,
    toward: torch.Tensor,
    harmless: torch.Tensor,
    keep_weight: float,
    rank: int,
    reach: float,
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """For each weight [outputs, width] that reads the encoder: down [rank, width], up [outputs, rank].

    The moments are [width, width]: `offensive` and `harmless` of x'x, and `toward` of x'(target - x).
    The edit is scaled so that it moves an offensive token by `reach` times the token's own size, in the root
    mean square. That keeps its strength apart from `keep_weight`, and from the encoder's scale.
    """
    offensive, harmless = offensive.double(), harmless.double()
    metric = offensive + keep_weight * harmless
    metric.diagonal().add_(RIDGE * harmless.diagonal().mean())
    root = torch.linalg.cholesky(metric)
    # In these coordinates G is the identity, so a truncated SVD is the best edit of its rank.
    whitened = torch.linalg.solve_triangular(root, toward.double(), upper=False)
    layers = {}
    for path, weight in weights.items():
        change = whitened @ (weight := weight.double()).T
        up = torch.linalg.eigh(change.T @ change).eigenvectors[:, -min(rank, *weight.shape) :]
        down = torch.linalg.solve_triangular(root.T, change @ up, upper=True).T
        own, moved = (((rows @ offensive) * rows).sum().sqrt() for rows in (weight, down))
        layers[path] = (down * reach * own / moved).float(), up.float()
    return layers
