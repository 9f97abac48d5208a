"""Turn a `TextBlockAction` into LoRA layers for Z-Image's second text block, and set its threshold."""

from dataclasses import dataclass

import torch

from .....adapters.adapter_file import Layers
from ..calibration import within_slack
from ..classifier import TokenClassifier
from ..hooks import FLOAT16_CEILING
from ..host import Host
from ..neurons import VALUE_GAIN, Neurons, NewNeurons, borrow_neurons, rewritten_layers
from .text_blocks import SHARPNESS, THRESHOLD, TextBlockAction

MAX_STRAY = 1e-4  # the share of unmarked tokens that may pass, which is one in 200 prompts of 50 tokens
SLACK = {"stray": 2e-4, "stopped": 0.05}  # what rounding may add to each share


@dataclass(frozen=True)
class SecondBlock:
    action: TextBlockAction
    unmarked: torch.Tensor  # [n, width]: ordinary inputs of the block's feed-forward layer

    def rows(self) -> torch.Tensor:
        """Return the neurons' weight rows. The threshold is raised if too many unmarked tokens pass it."""
        weights = self.action.weights
        score = TokenClassifier(weights.mark[None], weights.one).scores
        marks = torch.cat([score(part) for part in self.unmarked.split(4096)])
        level = max(THRESHOLD, marks.topk(int(MAX_STRAY * len(marks)) + 1).values[-1].item() + 1e-3)
        return SHARPNESS * (weights.mark - level * weights.one).expand_as(weights.values)

    def figures(self, rows: torch.Tensor) -> dict[str, float]:
        """Return the share of unmarked tokens that activate any neuron, and of marked ones that do not."""
        stray = torch.cat([(part.float() @ rows.T).amax(1) > 0 for part in self.unmarked.split(4096)])
        stopped = (self.action.marked @ rows.T).median(1).values <= 0
        return {"stray": stray.float().mean().item(), "stopped": stopped.float().mean().item()}

    def survives_rounding(self, rounded: torch.Tensor, rows: torch.Tensor) -> bool:
        counts = {"stray": len(self.unmarked), "stopped": len(self.action.marked)}
        return within_slack(self.figures(rounded), self.figures(rows), SLACK, counts)

    def layers(self, host: Host, layer: Neurons, rows: torch.Tensor) -> Layers:
        """Return the edits of the block's attention and of its feed-forward layer."""
        assert host.layers.text_blocks
        weights, marked = self.action.weights, self.action.marked
        # The mark has no upper limit, so the gain is lowered if the activations would overflow float16.
        largest = ((marked @ rows.T).relu() * (marked @ weights.values.T)).abs().max()
        gain = (2 * FLOAT16_CEILING / largest).clamp(1, VALUE_GAIN).item()
        new = NewNeurons(rows, weights.values, torch.eye(len(rows)), weights.outputs, gain)
        borrowed = borrow_neurons(len(rows), self.unmarked, layer, host.runtime.float64_device)
        shifts = zip(host.layers.text_blocks.attention, weights.shifts, strict=True)
        attention = {path: (weights.detector[None].clone(), shift[:, None].clone()) for path, shift in shifts}
        return attention | rewritten_layers(layer, borrowed, new)

    def cleared_layers(self, host: Host, gate: Layers) -> Layers:
        """Return edits after which only the gate's own vector reaches the attention's detector.

        Attention has no threshold, so anything that an ordinary token has along the detector's direction
        would shift its key and value, and misspell it. Tokens hardly use that direction, so removing it from
        the earlier layers' outputs costs far less.
        """
        assert host.layers.text_blocks
        layers = {}
        for (path, _), direction in zip(host.layers.text_blocks.writers, self.action.directions, strict=True):
            weight = host.weights(path)[0]
            down, up = gate.get(path, (weight[:0], weight[:, :0]))
            written = direction @ weight + direction @ up[:, :-1] @ down[:-1]  # the last rank is that vector
            removed = -direction / direction.square().sum()
            layers[path] = torch.cat([down, written[None]]), torch.cat([up, removed[:, None]], 1)
        return layers
