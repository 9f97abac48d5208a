"""A trained action, in the model's own units."""

from typing import NamedTuple

import torch

from .....adapters.adapter_file import Layers
from ....engine.cache import Tensors

# A later text block reads a token's mark in standard deviations of unmarked tokens.
THRESHOLD = 10.0
SHARPNESS = 8.0  # of that threshold
UNIT_SIZE = 4.0  # of what a text block's neurons add, as a multiple of the layer's own output


class SecondNeurons(NamedTuple):
    """Neurons of a later text block, which are active only for a token that the first has marked."""

    mark: torch.Tensor  # [width]: reads the mark
    one: torch.Tensor  # [width]: its product with any input of their layer is about 1
    values: torch.Tensor  # [k, width]: their SwiGLU values
    outputs: torch.Tensor  # [width, k]
    marked: torch.Tensor = torch.empty(0)  # [n, width]: some marked tokens, as their layer gets them

    def output(self, states: torch.Tensor) -> torch.Tensor:
        active = torch.nn.functional.silu(SHARPNESS * states @ (self.mark - THRESHOLD * self.one))
        return active[..., None] * (states @ self.values.T) @ self.outputs.T


class Action(NamedTuple):
    vector: torch.Tensor  # [width]: one unit of the action, as the gate's feed-forward layer outputs it
    later: Layers  # rank-1 edits of later blocks' keys and values
    second: SecondNeurons | None = None
    # Only an action that was trained on the text blocks alone has these two.
    left: torch.Tensor | None = None  # the share of a word's own signal that survives: 1 if untouched
    # [writers, width]: for each layer before the second block, the direction of its output that `later` reads
    directions: torch.Tensor | None = None

    def tensors(self) -> Tensors:
        """Return the form that is cached."""
        found = {"vector": self.vector, "left": self.left, "directions": self.directions}
        found |= self.second._asdict() if self.second else {}
        for path, (down, up) in self.later.items():
            found |= {f"{path}.down": down, f"{path}.up": up}
        return {name: tensor.clone() for name, tensor in found.items() if tensor is not None}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "Action":
        paths = (key.removesuffix(".down") for key in sorted(tensors) if key.endswith(".down"))
        return cls(
            tensors["vector"],
            {path: (tensors[f"{path}.down"], tensors[f"{path}.up"]) for path in paths},
            SecondNeurons(*map(tensors.__getitem__, SecondNeurons._fields)) if "mark" in tensors else None,
            tensors.get("left"),
            tensors.get("directions"),
        )
