"""Set the threshold of the second text block's neurons, and measure which tokens then pass it."""

from dataclasses import dataclass

import torch

from ....adapters.adapter_file import Layers
from ...engine.cache import Tensors
from .calibration import within_slack
from .classifier import Classifier
from .host import CEILING, Host
from .neurons import VALUE_GAIN, Neurons, Rewrite, borrow, rewritten_layers
from .text_action import SHARPNESS, THRESHOLD

STRAY = 1e-4  # the share of unflagged tokens that may pass, which is one in 200 prompts of 50 tokens
SLACK = {"stray": 2e-4, "stopped": 0.05}  # what rounding may add to each share


@dataclass(frozen=True)
class SecondThreshold:
    """`usual` and the action's `flagged` are inputs [n, width] of the second block's feed-forward layer."""

    action: Tensors
    usual: torch.Tensor

    def rows(self) -> torch.Tensor:
        """Return the neurons' rows. The level that they were learnt at is raised if too many tokens stray."""
        flag, one = self.action["flag"], self.action["one"]
        flags = torch.cat(list(map(Classifier(flag[None], one).scores, self.usual.split(4096))))
        level = max(THRESHOLD, flags.topk(int(STRAY * len(flags)) + 1).values[-1].item() + 1e-3)
        return SHARPNESS * (flag - level * one).expand_as(self.action["values"])

    def figures(self, rows: torch.Tensor) -> dict[str, float]:
        """Return the share of usual tokens that open any neuron, and of flagged ones that open too few."""
        stray = torch.cat([(part.float() @ rows.T).amax(1) > 0 for part in self.usual.split(4096)])
        stopped = (self.action["flagged"] @ rows.T).median(1).values <= 0
        return {"stray": stray.float().mean().item(), "stopped": stopped.float().mean().item()}

    def alike(self, rounded: torch.Tensor, rows: torch.Tensor) -> bool:
        """Tell whether rounding the rows left both figures within SLACK, or else changed only one token."""
        counts = {"stray": len(self.usual), "stopped": len(self.action["flagged"])}
        return within_slack(self.figures(rounded), self.figures(rows), SLACK, counts)

    def layers(self, host: Host, layer: Neurons, rows: torch.Tensor) -> Layers:
        """Return the second block's edits."""
        assert host.text_blocks
        action = self.action
        # The flag has no upper limit, so the gain gives way if the activations would overflow float16.
        most = ((action["flagged"] @ rows.T).relu() * (action["flagged"] @ action["values"].T)).abs().max()
        gain = (2 * CEILING / most).clamp(1, VALUE_GAIN).item()
        rewrite = Rewrite(rows, action["values"], torch.eye(len(rows)), action["outputs"], gain)
        shifts = zip(host.text_blocks.attention, action["shifts"], strict=True)
        return {
            **{path: (action["reader"][None].clone(), shift[:, None].clone()) for path, shift in shifts},
            **rewritten_layers(layer, borrow(len(rows), self.usual, layer, host.algebra_device()), rewrite),
        }
