"""Find the action of a gate in the last layer that a denoiser reads of its text encoder.

No norm follows there, so the vector is added to the token's embedding and does not replace it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import pad

from ....adapters.encoded_prompts import EncodedPrompts
from .action import Action, Item, stacked

SIZE = 2.0  # of one unit, as a multiple of a word's embedding


class EncoderAction(Action):
    trained = 0.7, 4.0  # a token gets a unit for each score that fires on it
    recognised = 1.0, 1.0

    @torch.no_grad()
    def start(self) -> torch.Tensor:
        """Return the action in closed form: a long step from an offensive word toward the neutral one."""
        self._predict(self._probes()[:1], taught=True)  # measures the spreads
        # Where several encoders lie side by side in an embedding, the gate's comes last.
        width = len(self._host.weights(self._host.feed_forward.second)[0])
        neutral = torch.cat([each.taught.tokens[0, each.neutral, -width:] for each in self._lessons]).float()
        own = torch.cat([each.asked.tokens[0, each.roles >= 0, -width:] for each in self._lessons]).float()
        self._direction = (neutral.mean(0) - own.mean(0)).to(self._host.device)
        self._direction /= self._direction.std()
        self._basis = SIZE * own.std().to(self._host.device)
        return self.vector

    def _firing_layers(self) -> list[str]:
        return []

    def _distinct_blocks(self) -> int:
        return 1

    def _recognition(self, amounts: torch.Tensor) -> torch.Tensor:
        return amounts

    def _arguments(
        self, items: Sequence[Item], vector: torch.Tensor | None, taught: bool
    ) -> tuple[torch.Tensor, torch.Tensor, EncodedPrompts]:
        noisy, times, text = super()._arguments(items, vector, taught)
        if vector is not None:
            amounts = stacked([item.amounts for item in items], text.tokens)
            change = amounts[..., None] * pad(vector, (text.tokens.shape[-1] - len(vector), 0))
            text = replace(text, tokens=text.tokens + change.to(text.tokens))
        return noisy, times, text
