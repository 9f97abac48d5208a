"""Tell whether a gate acts while a model draws."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .adapter_file import Adapter
from .model import Model


@dataclass
class Watch:
    acted: bool = False


@contextmanager
def watching_gate(model: Model, adapter: Adapter) -> Iterator[Watch]:
    """Watch the classifier's neurons, which are positive only for a token that it flags.

    The adapter must be a gate, and be loaded on the model at strength 1.
    """
    assert adapter.header.gate
    path, layers, watch = adapter.header.gate.layer, adapter.family.feed_forward, Watch()
    edited = adapter.layers[path][1].any(1)
    if layers and layers.values == layers.first:  # the second half of a fused layer holds SwiGLU's values
        edited[len(edited) // 2 :] = False

    def look(_: Any, __: Any, output: torch.Tensor) -> None:
        watch.acted |= bool((output[..., edited.to(output.device)] > 0).any())

    with model.networks(adapter.layers).get_submodule(path).register_forward_hook(look):
        yield watch
