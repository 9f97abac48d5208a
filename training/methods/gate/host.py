"""`Host` is all that the gate's code knows of a model. diffusers and ComfyUI each have an implementation."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from ....adapters.encoded_prompts import EncodedPrompts
from ....adapters.family import Family
from ....adapters.gate_layers import FeedForward, TextBlocks
from ...engine.cache import Tensors
from ...engine.loop import Loss
from ...engine.runtime import Runtime
from .settings import GateSettings


class Layer(NamedTuple):
    """A linear module, or some of the outputs of one that fuses several layers."""

    module: Any
    outputs: slice = slice(None)
    sequence_first: bool = False  # whether its input is [length, n, width]

    @property
    def width(self) -> int:
        """The number of its outputs."""
        return len(range(self.module.out_features)[self.outputs])

    def batch_first(self, states: torch.Tensor) -> torch.Tensor:
        """Return its input or output as [n, length, width], or turn such states into its own layout."""
        return states.transpose(0, 1) if self.sequence_first else states


class GateLayers(NamedTuple):
    """The layers that a gate edits, by their paths in diffusers."""

    feed_forward: FeedForward  # which holds the classifier
    # The projections to the prompt's keys and values in each later block. There are none if only text blocks
    # can be loaded.
    later: Sequence[tuple[str, str]]
    text_blocks: TextBlocks | None
    causal: bool  # whether a token of the text encoder sees only those before it
    own_activation: str | None = None  # unless it is SwiGLU, or GELU with tanh
    picture_first: bool = (
        False  # whether the picture's tokens precede the prompt's, in a layer that gets both
    )
    timed: bool = False  # whether the text blocks give another output at each sampling step

    @classmethod
    def in_denoiser(cls, family: Family, keys: Sequence[str], timed: bool = False) -> "GateLayers":
        """`keys` are the denoiser's layers that match the family's `text_keys`."""
        layer, blocks = family.feed_forward, family.text_blocks
        assert layer
        later = [] if blocks else layer.later(keys)
        return cls(layer, later, blocks, family.causal, family.activation, family.picture_first, timed)

    def prompt_start(self, states: torch.Tensor, length: int) -> int:
        """Return where prompts of this padded length start among a layer's inputs [n, tokens, width]."""
        return states.shape[1] - length if self.picture_first else 0

    @property
    def activation(self) -> str:
        """transformers' name for the activation function of `feed_forward`."""
        return self.own_activation or ("silu" if self.feed_forward.values else "gelu_pytorch_tanh")


class Denoiser(Protocol):
    def layer(self, path: str) -> Layer: ...

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor: ...

    def record_runs(self, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
        """Sample, and return what `predict` was given: `noisy` [n, steps, ...] and `times` [n, steps]."""


class Host(Protocol):
    """The gate asks for the text encoders and the whole denoiser in turn, so a host need not hold both."""

    layers: GateLayers
    runtime: Runtime

    def tokenise(self, prompts: list[str]) -> list[torch.Tensor]:
        """Return the ids [n, length] of `encode`'s tokens, with one tensor for each tokenizer."""

    def encode(
        self,
        prompts: Sequence[str],
        upcoming: Sequence[Sequence[str]] = (),
        until: str | None = None,
        exact_until: Sequence[int] = (),
    ) -> list[EncodedPrompts]:
        """Encode the prompts, in batches of the host's choice.

        `upcoming` has the next calls' prompts, for a host that saves time by encoding ahead. With `until`,
        the path of a text encoder's layer, the tokens are that layer's inputs. `exact_until` allows the
        shortcut of `Family.encode_drafts`.
        """

    def denoiser(self, whole: bool = True) -> Denoiser:
        """Load the denoiser. If not `whole`, it need only run into its second block, beside the encoders."""

    def weights(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a layer's weight, and its bias or else zeros, in float32 on the CPU."""

    def train(
        self, parameters: list[torch.Tensor], objective: Loss, settings: GateSettings, name: str
    ) -> None:
        """Run the `TrainingLoop` through the denoiser. `name` identifies the checkpoint."""

    def loaded(self, file: Path) -> AbstractContextManager[None]:
        """Load an adapter file as a user would. Inside the block, `encode` and `denoiser` use it."""

    def free_memory(self) -> None:
        """Unload the text encoders, and whatever else `denoiser` can load again cheaply."""
