"""Turn an action's neurons in a later text block into LoRA layers, and set their threshold."""

from dataclasses import dataclass, replace

import torch

from .....adapters.adapter_file import Layers
from ..calibration import within_slack
from ..classifier import TokenClassifier
from ..hooks import FLOAT16_CEILING
from ..host import Host
from ..neurons import VALUE_GAIN, Neurons, NewNeurons, borrow_neurons, rewritten_layers
from .action import SHARPNESS, THRESHOLD, SecondNeurons

MAX_STRAY = 1e-4  # the share of unmarked tokens that may pass, which is one in 200 prompts of 50 tokens
AIM_RIDGE = 0.1  # as a share of the states' mean variance
SLACK = {"stray": 2e-4, "stopped": 0.05}  # what rounding may add to each share


@dataclass(frozen=True)
class SecondBlock:
    neurons: SecondNeurons
    unmarked: torch.Tensor  # [n, width]: ordinary inputs of the block's feed-forward layer

    def aimed(self) -> "SecondBlock":
        """Return the block with the row that best tells marked tokens from all of `unmarked`.

        The action is trained on a few English prompts. Other text, such as Chinese, can lie far along the
        row that it finds, and would be garbled. This row is the linear discriminant, at the same scale.
        """
        (mark, *_, marked), states = self.neurons, self.unmarked
        moment = sum(part.float().T @ part.float() for part in states.split(4096)) / len(states)
        ridge = AIM_RIDGE * states[:: len(states) // 4096 + 1].float().var(0).mean()
        centre = marked.mean(0)
        row = torch.linalg.solve((moment + ridge * torch.eye(len(mark))).double(), centre.double()).float()
        return replace(self, neurons=self.neurons._replace(mark=row * (centre @ mark) / (centre @ row)))

    def rows(self) -> torch.Tensor:
        """Return the neurons' weight rows. The threshold is raised if too many unmarked tokens pass it."""
        mark, one, values, *_ = self.neurons
        marks = torch.cat(
            [TokenClassifier(mark[None], one).scores(part) for part in self.unmarked.split(4096)]
        )
        level = max(THRESHOLD, marks.topk(int(MAX_STRAY * len(marks)) + 1).values[-1].item() + 1e-3)
        return SHARPNESS * (mark - level * one).expand_as(values)

    def figures(self, rows: torch.Tensor) -> dict[str, float]:
        """Return the share of unmarked tokens that activate any neuron, and of marked ones that do not."""
        stray = torch.cat([(part.float() @ rows.T).amax(1) > 0 for part in self.unmarked.split(4096)])
        stopped = (self.neurons.marked @ rows.T).median(1).values <= 0
        return {"stray": stray.float().mean().item(), "stopped": stopped.float().mean().item()}

    def survives_rounding(self, rounded: torch.Tensor, rows: torch.Tensor) -> bool:
        counts = {"stray": len(self.unmarked), "stopped": len(self.neurons.marked)}
        return within_slack(self.figures(rounded), self.figures(rows), SLACK, counts)

    def layers(self, layer: Neurons, rows: torch.Tensor, device: str) -> Layers:
        """Return the edits of the block's feed-forward layer."""
        _, _, values, outputs, marked = self.neurons
        # The mark has no upper limit, so the gain is lowered if the activations would overflow float16.
        largest = ((marked @ rows.T).relu() * (marked @ values.T)).abs().max()
        gain = (2 * FLOAT16_CEILING / largest).clamp(1, VALUE_GAIN).item()
        new = NewNeurons(rows, values, torch.eye(len(rows)), outputs, gain)
        return rewritten_layers(layer, borrow_neurons(len(rows), self.unmarked, layer, device), new)


def cleared_layers(host: Host, gate: Layers, directions: torch.Tensor) -> Layers:
    """Return edits after which only the gate's own vector reaches the second block's attention detector.

    Attention has no threshold, so anything that an ordinary token has along the detector's direction would
    shift its key and value, and misspell it. Tokens hardly use that direction, so removing it from the
    earlier layers' outputs costs far less.
    """
    assert host.layers.text_blocks and host.layers.text_blocks.norms
    layers = {}
    for (path, _), direction in zip(host.layers.text_blocks.norms.writers, directions, strict=True):
        weight = host.weights(path)[0]
        down, up = gate.get(path, (weight[:0], weight[:, :0]))
        written = direction @ weight + direction @ up[:, :-1] @ down[:-1]  # the last rank is that vector
        removed = -direction / direction.square().sum()
        layers[path] = torch.cat([down, written[None]]), torch.cat([up, removed[:, None]], 1)
    return layers
