"""Borrow neurons of a feed-forward layer, and write the classifier and the action into them as a LoRA."""

from dataclasses import dataclass

import torch
from torch.nn.functional import gelu

from ...adapters.adapter_file import Layers
from ...adapters.family import FeedForward

RIDGE = 1e-4  # of the neurons' mean square
# The classifier's rows are scaled by this. GELU then acts as a sharp threshold, and what a strength other
# than 1 leaves of a neuron's old weights is too small to matter.
GAIN = 16.0
FULL = 2.0  # the summed activation at which a token gets one unit of the action
CEILING = torch.finfo(torch.float16).max / 4  # for the layer's output, as some hosts run in float16


@dataclass(frozen=True)
class Loan:
    """These neurons are free for other work, as the rest can stand in for them."""

    neurons: torch.Tensor  # [k]
    # [k, all]: each one's activation, less the others' best linear prediction of it.
    unpredicted: torch.Tensor


def borrow(
    count: int, states: torch.Tensor, first: torch.Tensor, bias: torch.Tensor, second: torch.Tensor
) -> Loan:
    """Choose, one by one, the neurons whose loss changes the layer's output least on `states` [n, width]."""
    moment = first.new_zeros(len(first), len(first))
    for part in states.split(4096):
        active = gelu(torch.addmm(bias, part.to(first), first.T), approximate="tanh")
        moment += active.T @ active / len(states)
    moment = moment.double()
    moment.diagonal().add_(RIDGE * moment.diagonal().mean())
    precision = torch.cholesky_inverse(torch.linalg.cholesky(moment))
    # The inverse of a diagonal entry is what the remaining neurons cannot predict of that one.
    diagonal, reach = precision.diagonal().clone(), second.double().square().sum(0)
    chosen: list[int] = []
    gone = precision.new_zeros(0, len(precision))
    for _ in range(count):
        costs = reach / diagonal
        costs[chosen] = torch.inf
        chosen.append(neuron := int(costs.argmin()))
        row = precision[neuron] - gone[:, neuron] @ gone
        gone = torch.cat([gone, (row / row[neuron].sqrt())[None]])
        diagonal -= gone[-1].square()
    unpredicted = torch.linalg.solve(precision[chosen][:, chosen], precision[chosen])
    return Loan(torch.tensor(chosen), unpredicted.float().cpu())


def action_size(rows: torch.Tensor, action: torch.Tensor, states: torch.Tensor) -> float:
    """Return what the action is scaled by: 1 / FULL, or less if `states` would then overflow float16."""
    most = max((GAIN * part.float() @ rows.T).relu().sum(-1).max().item() for part in states.split(4096))
    return min(1 / FULL, CEILING / max(most * action.abs().max().item(), 1))


def gate_layers(
    paths: FeedForward,
    loan: Loan,
    rows: torch.Tensor,
    action: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
) -> Layers:
    """Return the edits that give the neurons `rows` as their weights, and `action` as their output."""
    select = torch.zeros(len(first), len(loan.neurons))
    select[loan.neurons, torch.arange(len(loan.neurons))] = 1
    down = torch.cat([loan.unpredicted, select.sum(1)[None]])
    up = torch.cat([-second[:, loan.neurons], action[:, None]], 1)
    return {paths.first: (rows - first[loan.neurons], select), paths.second: (down, up)}
