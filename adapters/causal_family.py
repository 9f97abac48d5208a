"""The base class of the families whose text encoder is a language model."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from . import causal
from .encoded_prompts import EncodedPrompts
from .family import NO_TOKEN, Family, Sampling, padded_ids

CPU_GATE = {
    "gate": {"most_prompts": 10240}
}  # the recipe of a family whose gate is meant to be built on a CPU


class CausalFamily(Family):
    """Encodes an opening once for all the prompts that have it, and leaves out any masked padding.

    A stock pipeline pads each prompt to some hundred tokens, which costs over ten times as much.
    """

    causal = shares_openings = True
    encodes_negative = False
    usual_tokens = 30
    final_norm = True  # whether the encoder's last hidden state has been through its final norm

    @abstractmethod
    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        """Return each prompt's token ids, with its template and without padding."""

    def hidden_layers(self, pipe: Any, sampling: Sampling) -> Sequence[int]:
        """Return which of the encoder's `hidden_states` the denoiser reads."""
        return [-2]

    def denoiser_tokens(self, pipe: Any, sampling: Sampling, row: torch.Tensor) -> torch.Tensor:
        """Return those of a prompt's states or ids [length, ...] that the denoiser gets."""
        return row

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        return self.encode_drafts(pipe, sampling, prompts, ())

    def encode_drafts(
        self, pipe: Any, sampling: Sampling, prompts: list[str], exact_until: Sequence[int]
    ) -> EncodedPrompts:
        ids, layers = partial(self.prompt_ids, pipe, sampling), self.hidden_layers(pipe, sampling)
        with ExitStack() as hooks:
            if not self.final_norm:
                norm = pipe.text_encoder.get_decoder().norm
                hooks.enter_context(norm.register_forward_hook(lambda _, inputs, __: inputs[0]))
            rows = causal.encode_drafts(pipe.text_encoder, ids, prompts, layers, exact_until)
        return EncodedPrompts.unpadded([self.denoiser_tokens(pipe, sampling, row) for row in rows])

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        rows = map(torch.tensor, self.prompt_ids(pipe, sampling, prompts))
        return [
            padded_ids(self.denoiser_tokens(pipe, sampling, row).clamp(min=NO_TOKEN).tolist() for row in rows)
        ]
