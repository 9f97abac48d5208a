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

    def later(self, paths: Iterable[str]) -> list[tuple[str, str]]:
        """Return the prompt's key and value projections, among `paths`, in each block after this one."""
        keys = {int(path.split(".")[1]): path for path in paths if path.endswith(".add_k_proj")}
        after = sorted(block for block in keys if block > int(self.first.split(".")[1]))
        return [(keys[block], keys[block].replace("add_k", "add_v")) for block in after]


class TextBlocks(NamedTuple):
    """Two transformer blocks that process only the prompt, before it is joined with the image.

    A gate's classifier goes in the first block's feed-forward layer, and training needs no other part of the
    denoiser.
    """

    first: str  # the first module to receive the first block's input
    # The layers that write to the residual stream before the second block, each with any norm after it.
    writers: tuple[tuple[str, str | None], ...]
    attention_norm: str  # the second block's, before its attention
    attention: tuple[str, str]  # the paths that make the second block's keys and values
    feed_forward: FeedForward  # the second block's
    last: str  # the module that outputs the processed prompt
    modules: tuple[str, ...]  # the denoiser's children that these blocks need
    multiple: int  # the denoiser pads a prompt's length to a multiple of this
    blank: tuple[int, ...]  # the shape of the smallest latent that the denoiser accepts
