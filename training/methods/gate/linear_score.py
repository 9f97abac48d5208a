"""Train one linear score under strong noise, so that it learns what its examples share, and not each one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import softplus

from .classifier import missed_loss, warm_up_and_decay
from .whitened import WhitenedExamples

OFFENSIVE, HARMLESS_TOKENS = 64, 512  # in a batch


class LinearScore(NamedTuple):
    """The settings of such a score."""

    steps: int
    learning_rate: float
    noise: float  # added to the states, in standard deviations
    harmless_weight: float  # of the loss on harmless tokens, against 1 for the offensive examples

    def train(
        self, offensive: WhitenedExamples, harmless: Sequence[WhitenedExamples], seed: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a row [1, width] and its bias. Each of `harmless` gives as many tokens, by its weights."""
        generator, states = torch.Generator().manual_seed(seed), offensive.states
        row = 1e-6 * torch.ones(1, states.shape[2], device=states.device)
        row, bias = row.requires_grad_(), torch.full((1,), -3.0, device=states.device, requires_grad=True)
        optimiser = torch.optim.Adam([row, bias], fused=True)

        def batches(weights: torch.Tensor, count: int) -> torch.Tensor:
            return torch.multinomial(weights, self.steps * count, True, generator=generator).view(-1, count)

        chosen = batches(offensive.word_weights, OFFENSIVE)
        others = [
            (each, batches(each.harmless_weights, HARMLESS_TOKENS // len(harmless))) for each in harmless
        ]
        for step in range(self.steps):
            places, owners = offensive.tokens_of(chosen[step])
            sampled = (each.at(each.harmless[at[step]], step) for each, at in others)
            batch = torch.cat([offensive.at(places, step), *sampled])
            margins = torch.cat([each.margins[at[step]] for each, at in others])
            noise = self.noise * torch.randn(len(batch), generator=generator).to(batch)
            with torch.enable_grad():
                # Noise in a state moves its score in proportion to the row's length.
                scores = (batch @ row[0] + bias + noise * row.norm()).cpu()
                loss = missed_loss(scores[: len(owners)], owners, offensive.sizes[chosen[step]], spread=0)
                loss += self.harmless_weight * softplus(scores[len(owners) :] + margins).mean()
                row.grad, bias.grad = torch.autograd.grad(loss, (row, bias))
            optimiser.param_groups[0]["lr"] = self.learning_rate * warm_up_and_decay(
                (step + 0.5) / self.steps
            )
            optimiser.step()
        return row.detach(), bias.detach()
