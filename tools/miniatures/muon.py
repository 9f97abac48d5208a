"""The Muon optimiser in float32. torch's own uses bfloat16, which is much slower on most CPUs."""

from collections.abc import Iterable
from typing import Any

import torch


class Muon(torch.optim.Optimizer):
    """Muon steps along the orthogonalised momentum of each matrix (Jordan et al., 2024)."""

    def __init__(self, matrices: Iterable[torch.Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in (weight for weight in group["params"] if weight.grad is not None):
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 0.1)
                direction = _orthogonalise(matrix.grad.lerp(momentum, 0.9).flatten(1))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                # This factor gives a step the size of Adam's, so that the two can share a learning rate.
                matrix.sub_(
                    direction.view(matrix.shape), alpha=group["lr"] * 0.2 * max(direction.shape) ** 0.5
                )


def _orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Push every singular value toward 1 by a Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
