"""The action for a gate in a text encoder, as in SDXL. It sits in the last layer that the denoiser reads.

No norm follows that layer, so the vector is added to the token's embedding and does not replace it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import pad

from ..hooks import DenoiserInputs
from .denoiser import DenoiserActionTrainer, NoisyExample
from .examples import stacked

UNIT_SIZE = 2.0  # as a multiple of a word's embedding


class TextEncoderActionTrainer(DenoiserActionTrainer):
    trained_amounts = 0.7, 4.0  # a token gets one unit for each of the classifier's scores that is positive
    detected_amount = 1.0
    neutral_share = 1.5  # as the token is not replaced, the vector has to outweigh it

    @torch.no_grad()
    def _closed_form(self) -> None:
        """Set the vector to a long step from the offensive words' mean toward the neutral word."""
        self._teacher(self._probes()[0])  # fills self._stds
        # Where several encoders' outputs are concatenated, the gate's encoder comes last.
        width = len(self._host.weights(self._gate_output)[0])
        neutral = torch.cat(
            [each.teacher.tokens[0, each.neutral, -width:] for each in self._examples]
        ).float()
        own = torch.cat(
            [each.student.tokens[0, each.labels >= 0, -width:] for each in self._examples]
        ).float()
        self._direction = (neutral.mean(0) - own.mean(0)).to(self._device)
        self._direction /= self._direction.std()
        self._scale = UNIT_SIZE * own.std().to(self._device)

    def _inputs(
        self, items: Sequence[NoisyExample], vector: torch.Tensor | None = None, teacher: bool = False
    ) -> DenoiserInputs:
        noisy, times, text = super()._inputs(items, vector, teacher)
        if vector is not None:
            amounts = stacked([item.amounts for item in items], text.tokens)
            change = amounts[..., None] * pad(vector, (text.tokens.shape[-1] - len(vector), 0))
            text = replace(text, tokens=text.tokens + change.to(text.tokens))
        return noisy, times, text
