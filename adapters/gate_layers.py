"""Describe the layers of a model that a gate can be written into."""

from collections.abc import Iterable
from typing import NamedTuple

from .networks import encoder_of


class FeedForward(NamedTuple):
    """The paths of a feed-forward layer: the linear layer `first`, an activation, then `second`.

    In SwiGLU the activation is multiplied by the output of `values`. If `values` equals `first`, the two
    projections are fused, and the values are the second half of that layer's output.
    """

    first: str
    second: str
    values: str | None = None

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self)))

    @property
    def in_encoder(self) -> bool:
        return encoder_of(self.first) is not None

    def later(self, keys: Iterable[str]) -> list[tuple[str, str]]:
        """Return those of the projections to `keys` that come after this layer, each with the values'."""
        stack, after = self.first.partition(".")[0], list(keys)
        if own := [it for it in after if it.startswith(f"{stack}.")]:  # so not FLUX's single-stream blocks
            after = [it for it in own if _block(it) > _block(self.first)]
        return [(path, values_path(path)) for path in sorted(after, key=_block)]


def values_path(keys: str) -> str:
    """Return the path of the projection to an attention layer's values, from that to its keys."""
    layer, _, name = keys.rpartition(".")
    return f"{layer}.{name.replace('_k', '_v')}"


def _block(path: str) -> int:
    return int(path.split(".")[1])


class OutputNorms(NamedTuple):
    """Text blocks in which a norm follows every layer, so that no layer's output can replace a token."""

    first: str  # the first module to receive the first block's input
    # The layers that write to the residual stream before the second block, each with any norm after it.
    writers: tuple[tuple[str, str | None], ...]
    attention_norm: str  # the second block's, before its attention


class TextBlocks(NamedTuple):
    """Transformer blocks that process only the prompt, before it is joined with the image.

    A gate's classifier goes in the first block's feed-forward layer. A later attention layer spreads its
    decision over the lettering, and the feed-forward layer after that acts on it. Training needs no other
    part of the denoiser.
    """

    attention: tuple[str, str]  # the paths that make that attention layer's keys and values
    feed_forward: FeedForward  # the one after it
    last: str  # the block that holds `feed_forward`
    modules: tuple[str, ...]  # the parts of the denoiser that are needed to get that far
    blank: tuple[int, ...]  # the shape of the smallest latent that the denoiser accepts
    multiple: int = 1  # the denoiser pads a prompt's length to a multiple of this
    norms: OutputNorms | None = None
    classifier_input: str | None = None  # a layer that gets the same input as the classifier, but sooner

    def needs(self, key: str) -> bool:
        """Tell whether the denoiser's weight with this name is in `modules`."""
        return f"{key}.".startswith(tuple(f"{module}." for module in self.modules))
