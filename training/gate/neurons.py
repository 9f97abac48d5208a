"""Borrow neurons of a feed-forward layer, and write the classifier and the action into them as a LoRA."""

from dataclasses import dataclass

import torch

from ...adapters.adapter_file import Layers
from ...adapters.family import FeedForward

RIDGE = 1e-4  # of the neurons' mean square
# The classifier's rows are scaled by this. GELU then acts as a sharp threshold, and what a strength other
# than 1 leaves of a neuron's old weights is too small to matter.
GAIN = 48.0
FULL = 2.0  # the summed activation at which a token gets one unit of the action
# Where no norm follows the layer, a second neuron takes away all of a score's activation above CAP. The gain
# is lower there, as the two large activations have to cancel in half precision.
CAPPED_GAIN, CAP = 8.0, 4.0
CEILING = torch.finfo(torch.float16).max / 4  # for the layer's output, as some hosts run in float16


@dataclass(frozen=True)
class Loan:
    """These neurons are free for other work, as the rest can stand in for them."""

    neurons: torch.Tensor  # [k]
    # [k, all]: each one's activation, less the others' best linear prediction of it.
    unpredicted: torch.Tensor


def borrow(
    count: int,
    states: torch.Tensor,
    first: torch.Tensor,
    bias: torch.Tensor,
    second: torch.Tensor,
    activation: str,
) -> Loan:
    """Choose, one by one, the neurons whose loss changes the layer's output least on `states` [n, width]."""
    from transformers.activations import ACT2FN

    moment = first.new_zeros(len(first), len(first))
    for part in states.split(4096):
        active = ACT2FN[activation](torch.addmm(bias.to(first), part.to(first), first.T))
        moment += active.T @ active / len(states)
    moment = moment.double()
    moment.diagonal().add_(RIDGE * moment.diagonal().mean())
    precision = torch.cholesky_inverse(torch.linalg.cholesky(moment))
    # The inverse of a diagonal entry is what the remaining neurons cannot predict of that one.
    diagonal, reach = precision.diagonal().clone(), second.to(precision).square().sum(0)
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


def open_neurons(
    rows: torch.Tensor, action: torch.Tensor, states: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a neuron's weights for each row, and the units of `action` in its activation.

    Those are 1 / FULL, or less if `states` would then overflow float16.
    """
    most = max((GAIN * part.float() @ rows.T).relu().sum(-1).max().item() for part in states.split(4096))
    size = min(1 / FULL, CEILING / max(most * action.abs().max().item(), 1))
    return GAIN * rows, torch.full((len(rows),), size)


def capped_neurons(rows: torch.Tensor, one: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the same with two neurons for each row, which together put out no more than one unit."""
    units = torch.full((len(rows),), 1 / CAP)
    return torch.cat([CAPPED_GAIN * rows, CAPPED_GAIN * rows - CAP * one]), torch.cat([units, -units])


def gate_layers(
    paths: FeedForward,
    loan: Loan,
    rows: torch.Tensor,
    units: torch.Tensor,
    action: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
) -> Layers:
    """Return the edits by which the neurons have the weights `rows`, and put out `units` of `action`."""
    select = torch.zeros(len(first), len(loan.neurons))
    select[loan.neurons, torch.arange(len(loan.neurons))] = 1
    down = torch.cat([loan.unpredicted, (select @ units)[None]])
    up = torch.cat([-second[:, loan.neurons], action[:, None]], 1)
    return {paths.first: (rows - first[loan.neurons], select), paths.second: (down, up)}
