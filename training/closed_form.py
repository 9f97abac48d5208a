"""This is solve's mathematics, in plain torch: it needs no pipeline, no peft and no gradient.

A token x that the text encoder gave is to become x + x D. D is the ridge regression that moves offensive
words' tokens to their targets and leaves harmless tokens where they are:

    G = mean(x'x) over offensive tokens + keep_weight * mean(x'x) over harmless ones + ridge
    D = inverse(G) mean(x'(target - x))
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

RIDGE = 1e-3  # of the mean diagonal of the harmless moment
# A word that must go is pushed until it moves this many times as far as the average offensive token.
FURTHER, ROUNDS, LEAST_PUSH, MOST_PUSH = 1.3, 8, 0.25, 8.0


class PriorityTokens(NamedTuple):
    """These are the tokens of words that must be suppressed, even if they resemble harmless ones."""

    tokens: torch.Tensor  # [n, width]
    moves: torch.Tensor  # [n, width]: the target less the token
    shares: torch.Tensor  # [n]: what each weighs, where all other offensive tokens together weigh 1
    words: torch.Tensor  # [n]: the number of each one's word


class Moment:
    """This keeps the running mean of left' right over tokens, so that no token has to be stored."""

    def __init__(self) -> None:
        self.total, self.count = torch.zeros(()), torch.zeros(())

    def add(self, left: torch.Tensor, right: torch.Tensor, shares: torch.Tensor | None = None) -> None:
        """Add `left` [tokens, a] and `right` [tokens, b]. `shares` [tokens] says what each token weighs."""
        shares = torch.ones(len(left), device=left.device) if shares is None else shares
        self.total = self.total + ((left.float().T * shares) @ right.float()).cpu()
        self.count = self.count + shares.sum().cpu()

    def mean(self) -> torch.Tensor:
        return self.total / self.count.clamp(min=1)


def solve_layers(
    weights: Iterable[tuple[str, torch.Tensor]],
    offensive: torch.Tensor,
    toward: torch.Tensor,
    harmless: torch.Tensor,
    keep_weight: float,
    rank: int,
    reach: float,
    priority: PriorityTokens | None = None,
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return down [rank, width] and up [outputs, rank] for each weight [outputs, width].

    The moments are [width, width]: `offensive` and `harmless` of x'x, and `toward` of x'(target - x).
    The edit is scaled so that it moves an offensive token by `reach` times the token's own size, in the root
    mean square. That keeps its strength apart from `keep_weight`, and from the encoder's scale.
    """
    offensive, harmless = offensive.double(), harmless.double()
    metric = offensive + keep_weight * harmless
    if priority:
        metric += (theirs := ((priority.tokens.T * priority.shares) @ priority.tokens).double())
        # They do not count toward `reach`, or blocking a word would weaken the edit for all others.
        offensive = offensive if offensive.any() else theirs
    metric.diagonal().add_(RIDGE * harmless.diagonal().mean())
    root = torch.linalg.cholesky(metric)
    # In these coordinates G is the identity, so a truncated SVD is the best edit of its rank.
    whitened = torch.linalg.solve_triangular(root, toward.double(), upper=False)
    if priority:
        whitened += _pushed(priority, root, whitened, offensive)
    layers = {}
    for path, weight in weights:
        change = whitened @ (weight := weight.double()).T
        up = torch.linalg.eigh(change.T @ change).eigenvectors[:, -min(rank, *weight.shape) :]
        down = torch.linalg.solve_triangular(root.T, change @ up, upper=True).T
        own, moved = (((rows @ offensive) * rows).sum().sqrt() for rows in (weight, down))
        layers[path] = (down * reach * own / moved).float(), up.float()
    return layers


def _pushed(
    priority: PriorityTokens, root: torch.Tensor, others: torch.Tensor, moment: torch.Tensor
) -> torch.Tensor:
    """Return what the priority words add to the whitened edit `others`, each scaled to move far enough."""
    tokens, moves, shares = (part.double() for part in priority[:3])
    whitened = torch.linalg.solve_triangular(root, tokens.T, upper=False)

    def sizes(rows: torch.Tensor) -> torch.Tensor:
        return torch.bincount(priority.words, rows.square().sum(1)).sqrt()[priority.words]

    plain = torch.linalg.solve_triangular(root.T, others + (whitened * shares) @ moves, upper=True).float()
    wanted = FURTHER * sizes(tokens) * (((moment.float() @ plain) * plain).sum() / moment.trace()).sqrt()
    given, push = whitened.T @ others, torch.ones_like(shares)
    for _ in range(ROUNDS):
        moved = given + torch.linalg.multi_dot([whitened.T, whitened * shares * push, moves])
        push = (push * (wanted / sizes(moved)).nan_to_num(1) ** 1.5).clamp(LEAST_PUSH, MOST_PUSH)
    return (whitened * shares * push) @ moves
