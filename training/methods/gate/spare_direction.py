"""Clear the direction from which the second text block's attention reads the flag.

Attention has no threshold, so whatever an ordinary token has along that direction would shift its key and
value, and misspell it. The direction is one that tokens hardly use, so taking it away costs far less.
"""

import torch

from ....adapters.adapter_file import Layers
from ....adapters.encoded_prompts import EncodedPrompts
from .host import Denoiser, Host, alone, inputs_of


def fixed_states(host: Host, denoiser: Denoiser, like: EncodedPrompts) -> torch.Tensor:
    """Return what a reader gets [2, width] of the entry's bias and the padding, which no LoRA can change."""
    blocks = host.text_blocks
    assert blocks
    blank = EncodedPrompts.unmasked(torch.zeros_like(like.tokens[:1, :1]))
    (states,) = inputs_of(denoiser, [blocks.first], *alone(host, blank))
    return states[0, :2] * _gains(host, denoiser, blocks.attention_norm)


def written_directions(host: Host, denoiser: Denoiser, reader: torch.Tensor) -> torch.Tensor:
    """Return, for each of the blocks' `writers`, the direction of its output that reaches `reader`."""
    blocks = host.text_blocks
    assert blocks
    stream = reader * _gains(host, denoiser, blocks.attention_norm)
    return torch.stack([stream * (_gains(host, denoiser, norm) if norm else 1) for _, norm in blocks.writers])


def cleared_layers(host: Host, directions: torch.Tensor, gate: Layers) -> Layers:
    """Return edits after which no writer puts out its direction, except through the gate's own vector."""
    assert host.text_blocks
    layers = {}
    for (path, _), direction in zip(host.text_blocks.writers, directions, strict=True):
        weight = host.weights(path)[0]
        down, up = gate.get(path, (weight[:0], weight[:, :0]))
        written = direction @ weight + direction @ up[:, :-1] @ down[:-1]  # the last rank is that vector
        taken = -direction / direction.square().sum()
        layers[path] = torch.cat([down, written[None]]), torch.cat([up, taken[:, None]], 1)
    return layers


def _gains(host: Host, denoiser: Denoiser, norm: str) -> torch.Tensor:
    return denoiser.layer(norm).module.weight.detach().to(host.device, torch.float32)
