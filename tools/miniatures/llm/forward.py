"""Run a stock Z-Image transformer's own weights on a sample of the prompt's tokens.

The stock forward pass pads the picture and the prompt to multiples of 32 tokens, and most of a long prompt
decides nothing. Here one token can stand for many: attention counts it `weights` times. With every token
given once, the result is the stock one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from glyphsafe.adapters.bases.mini.model import LETTERS
from glyphsafe.adapters.families.z_image import MULTIPLE

# Of the text blocks' neurons, in training. A real model has fifteen times as many, and depends less on each.
DROPOUT = 0.1


class Tokens(NamedTuple):
    states: torch.Tensor  # [n, length, width]
    positions: torch.Tensor  # [n, length, 3]
    weights: torch.Tensor  # [n, length]


@contextmanager
def compiled(wanted: bool) -> Iterator[None]:
    """Compiling the blocks doubles their speed, but needs a C++ compiler and a few minutes."""
    with torch.compiler.set_stance("default" if wanted else "force_eager"):
        yield


def padded(lengths: torch.Tensor) -> torch.Tensor:
    return lengths + -lengths % MULTIPLE


def refined_text(
    model: Any, embeds: torch.Tensor, places: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor
) -> Tokens:
    """`embeds` [n, length, width] are normalised states of the tokens at `places` in prompts of `lengths`."""
    states = model.cap_embedder[1](embeds)
    states = states.where((places < lengths[:, None])[..., None], model.cap_pad_token.to(states))
    return _run_blocks(
        model, model.context_refiner, Tokens(states, F.pad(places[..., None] + 1, (0, 2)), weights)
    )


def refined_picture(model: Any, patches: torch.Tensor, time: torch.Tensor, lengths: torch.Tensor) -> Tokens:
    """`patches` are [n, LETTERS, 64]. One more token, the last, stands for all the padding."""
    count, (embedder,) = len(patches), model.all_x_embedder.values()
    states = embedder(patches)
    states = torch.cat([states, model.x_pad_token.to(states).expand(count, 1, -1)], 1)
    weights = F.pad(torch.ones(count, LETTERS), (0, 1), value=MULTIPLE - LETTERS)
    return _run_blocks(model, model.noise_refiner, Tokens(states, picture_positions(lengths), weights), time)


def picture_positions(lengths: torch.Tensor) -> torch.Tensor:
    positions = torch.zeros(len(lengths), LETTERS + 1, 3, dtype=torch.long)
    positions[:, :-1, 0], positions[:, :-1, 2] = padded(lengths)[:, None] + 1, torch.arange(LETTERS)
    return positions


def joint_blocks(model: Any, picture: Tokens, text: Tokens, time: torch.Tensor) -> torch.Tensor:
    """Return the states [n, LETTERS, width] that the final layer reads."""
    both = Tokens(*(torch.cat(pair, 1) for pair in zip(picture, text, strict=True)))
    return _run_blocks(model, model.layers, both, time, LETTERS).states


def to_patches(latents: torch.Tensor) -> torch.Tensor:
    """Turn latents [n, 16, 2, 2 * LETTERS] into the stock model's patches [n, LETTERS, 64]."""
    return latents.unflatten(3, (LETTERS, 2)).permute(0, 3, 2, 4, 1).flatten(2)


def _run_blocks(
    model: Any, blocks: Any, tokens: Tokens, time: torch.Tensor | None = None, wanted: int | None = None
) -> Tokens:
    """The last block gives only the first `wanted` tokens."""
    states = tokens.states
    rotary = model.rope_embedder(tokens.positions.flatten(0, 1)).view(*states.shape[:2], 1, -1)
    cos, sin = (part.to(states).contiguous() for part in (rotary.real, rotary.imag))
    bias = tokens.weights.log().to(states)[:, None, None]
    for block in blocks:
        modulation = None if time is None else block.adaLN_modulation(time)[:, None]
        kept = states.new_ones(len(states), 1, block.feed_forward.w2.in_features)
        kept = F.dropout(kept, DROPOUT, model.training and time is None)
        last = wanted if block is blocks[-1] else None
        states = run_block(block, states, (cos, sin), bias, kept, modulation, last)
    return tokens._replace(states=states)


@torch.compile(dynamic=True, options={"pattern_matcher": False})  # which would fuse the attention
def run_block(
    block: Any,
    states: torch.Tensor,
    rotary: tuple[torch.Tensor, torch.Tensor],
    bias: torch.Tensor,
    kept: torch.Tensor,
    modulation: torch.Tensor | None,
    wanted: int | None,
) -> torch.Tensor:
    attention, (scale, gate, ff_scale, ff_gate) = block.attention, _modulated(modulation)

    def heads(layer: Any, norm: Any, inputs: torch.Tensor) -> torch.Tensor:
        split = layer(inputs).unflatten(-1, (attention.heads, -1))
        if norm:
            a, b = _normed(norm, split).unflatten(-1, (-1, 2)).unbind(-1)
            c, s = (part[:, : a.shape[1]] for part in rotary)
            split = torch.cat([a * c - b * s, a * s + b * c], -1)
        return split.transpose(1, 2)

    inputs = _normed(block.attention_norm1, states) * scale
    queries = heads(attention.to_q, attention.norm_q, inputs[:, :wanted])
    keys, values = heads(attention.to_k, attention.norm_k, inputs), heads(attention.to_v, None, inputs)
    # On so few tokens, the backward pass of torch's fused attention is several times slower on a CPU.
    mixed = (queries @ keys.mT / keys.shape[-1] ** 0.5 + bias).softmax(-1) @ values
    attended = attention.to_out[0](mixed.transpose(1, 2).flatten(2))
    states = states[:, :wanted] + gate * _normed(block.attention_norm2, attended)
    inputs, layers = _normed(block.ffn_norm1, states) * ff_scale, block.feed_forward
    fed = layers.w2(F.silu(layers.w1(inputs)) * layers.w3(inputs) * kept)
    return states + ff_gate * _normed(block.ffn_norm2, fed)


def _modulated(modulation: torch.Tensor | None) -> tuple[Any, ...]:
    if modulation is None:
        return 1, 1, 1, 1
    scale, gate, ff_scale, ff_gate = modulation.chunk(4, -1)
    return 1 + scale, gate.tanh(), 1 + ff_scale, ff_gate.tanh()


def _normed(norm: Any, states: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(states, states.shape[-1:], norm.weight.to(states), norm.eps)
