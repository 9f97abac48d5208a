"""Borrow neurons of a feed-forward layer, and write the classifier and the action into them as a LoRA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ....adapters.adapter_file import Layers
from ....adapters.gate_layers import FeedForward
from ....core.errors import GlyphsafeError
from .hooks import FLOAT16_CEILING
from .host import Host

RIDGE = 1e-4  # of the neurons' mean square
# The classifier's rows are scaled by this. The activation then acts as a sharp threshold, and what a strength
# other than 1 leaves of a neuron's old weights is too small to matter.
GAIN = 48.0
VALUE_GAIN = 8.0  # likewise for the second row of a SwiGLU neuron, which must not change its sign
FULL = 2.0  # the summed activation at which a token gets one unit of the action
# Where no norm follows the layer, a second neuron takes away all of a score's activation above CAP. The gain
# is lower there, as the two large activations have to cancel in half precision.
CAPPED_GAIN, CAP = 8.0, 4.0
# The action is shrunk to fit float16 by no more than this. Further, and a word near the threshold gets too
# little of it. So it then keeps its full size, and the header's `peak` says that it needs bfloat16.
MOST_SHRUNK = 8.0


@dataclass(frozen=True)
class Neurons:
    """The weights of a feed-forward layer, with a row or a column for each neuron."""

    paths: FeedForward
    activation: str
    first: torch.Tensor
    bias: torch.Tensor
    second: torch.Tensor
    values: torch.Tensor | None  # in SwiGLU

    @classmethod
    def read(cls, host: Host, paths: FeedForward) -> "Neurons":
        (first, bias), (second, _), values = host.weights(paths.first), host.weights(paths.second), None
        if paths.values == paths.first:
            (first, values), bias = first.chunk(2), bias.chunk(2)[0]
        elif paths.values:
            values = host.weights(paths.values)[0]
        return cls(paths, host.layers.activation, first, bias, second, values)

    def edited(self, layers: Layers) -> "Neurons":
        """Return the weights with an adapter's edits in them."""
        paths = self.paths
        first, second = (layers[path][1] @ layers[path][0] for path in (paths.first, paths.second))
        values = self.values
        if values is not None and paths.values == paths.first:
            first, change = first.chunk(2)
            values = values + change
        elif values is not None and paths.values:
            values = values + layers[paths.values][1] @ layers[paths.values][0]
        return replace(self, first=self.first + first, second=self.second + second, values=values)

    def peak(self, states: torch.Tensor, device: str) -> float:
        """Return the largest of the activations and the outputs on `states` [n, width]."""
        second = self.second.to(device)
        sizes = (
            torch.cat([active, active @ second.T], 1).abs() for active in self.activations(states, device)
        )
        return max(size.max().item() for size in sizes)

    def __len__(self) -> int:
        return len(self.first)

    def activations(self, states: torch.Tensor, device: str) -> Iterator[torch.Tensor]:
        """Yield the neurons' activations on `states` [n, width], a part at a time."""
        from transformers.activations import ACT2FN

        first, bias = self.first.to(device), self.bias.to(device)
        values = None if self.values is None else self.values.to(device)
        for part in states.split(4096):
            active = ACT2FN[self.activation](torch.addmm(bias, part := part.to(first), first.T))
            yield active if values is None else active * (part @ values.T)


class NewNeurons(NamedTuple):
    """The new weights of k borrowed neurons. They output `units` [r, k] of the `actions` [width, r]."""

    rows: torch.Tensor  # [k, width]
    values: torch.Tensor  # [k, width], if the layer is SwiGLU
    units: torch.Tensor
    actions: torch.Tensor
    value_gain: float = VALUE_GAIN


@dataclass(frozen=True)
class BorrowedNeurons:
    """Neurons that the gate takes. The rest are refitted by least squares to reproduce their output."""

    neurons: torch.Tensor  # [k]
    # [k, all]: each one's activation, minus its best linear prediction from the remaining neurons.
    unpredicted: torch.Tensor
    old_values: float = 0  # in SwiGLU, the standard deviation of their values


def borrow_neurons(count: int, states: torch.Tensor, layer: Neurons, device: str) -> BorrowedNeurons:
    """Choose, one by one, the neurons whose loss changes the layer's output least on `states` [n, width]."""
    moment = torch.zeros(len(layer), len(layer), device=device)
    for active in layer.activations(states, device):
        moment.addmm_(active.T, active, alpha=1 / len(states))
    precision = _inverse(moment := moment.double())
    # The inverse of a diagonal entry is what the remaining neurons cannot predict of that one.
    diagonal, reach = precision.diagonal().clone(), layer.second.square().sum(0).to(precision)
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
    old = 0 if layer.values is None else (states[:4096].float() @ layer.values[chosen].T).std().item()
    return BorrowedNeurons(torch.tensor(chosen), unpredicted.float().cpu(), old)


def _inverse(moment: torch.Tensor) -> torch.Tensor:
    """Add a ridge in place, and invert. A wide layer's rounding errors may need a larger one than RIDGE."""
    mean = moment.diagonal().mean()
    for ridge in (RIDGE, 10 * RIDGE, 100 * RIDGE, 1000 * RIDGE):
        moment.diagonal().add_(ridge * mean)
        factor, failed = torch.linalg.cholesky_ex(moment)
        if not failed:
            return torch.cholesky_inverse(factor)
    raise GlyphsafeError("The gate's layer overflows on these prompts: try --precision fp32.")


def open_neurons(
    rows: torch.Tensor, action: torch.Tensor, states: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one neuron's weights for each classifier row, and the units of `action` per unit of activation.

    That is 1 / FULL, or a little less if the output on `states` then fits in float16.
    """
    most = max((GAIN * part.float() @ rows.T).relu().sum(-1).max().item() for part in states.split(4096))
    excess = most / FULL * action.abs().max().item() / FLOAT16_CEILING
    return GAIN * rows, torch.full((len(rows),), 1 / FULL / (excess if 1 < excess <= MOST_SHRUNK else 1))


def capped_neurons(rows: torch.Tensor, one: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Like `open_neurons`, with two neurons for each row, which together output at most one unit."""
    units = torch.full((len(rows),), 1 / CAP)
    return torch.cat([CAPPED_GAIN * rows, CAPPED_GAIN * rows - CAP * one]), torch.cat([units, -units])


def rewritten_layers(layer: Neurons, borrowed: BorrowedNeurons, new: NewNeurons) -> Layers:
    """Return the LoRA layers that refit the remaining neurons, and give the borrowed ones new weights."""
    paths, neurons = layer.paths, borrowed.neurons
    select = torch.zeros(len(layer), len(neurons))
    select[neurons, torch.arange(len(neurons))] = 1
    layers, units = {paths.first: (new.rows - layer.first[neurons], select)}, new.units
    if paths.values and layer.values is not None:
        # A LoRA has to cancel a neuron's old value. In half precision, what is left must stay below the new.
        gain = max(new.value_gain, borrowed.old_values)
        change, units = gain * new.values - layer.values[neurons], units / gain
        if paths.values == paths.first:
            change, chosen = torch.cat([layers[paths.first][0], change]), torch.block_diag(select, select)
        layers[paths.values] = change, chosen if paths.values == paths.first else select.clone()
    down = torch.cat([borrowed.unpredicted, units @ select.T])
    return layers | {paths.second: (down, torch.cat([-layer.second[:, neurons], new.actions], 1))}
