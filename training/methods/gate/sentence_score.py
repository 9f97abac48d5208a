"""Train the one linear score that flags hateful sentences with no listed word.

The words' scores cannot do this: they remember tokens, and a sentence has to be judged by its meaning. A few
hundred patterns are soon learnt by heart, so this is a single score, trained under strong noise.
"""

import torch
from torch.nn.functional import softplus

from .classifier import NOISES, missed_loss, warm_up_and_decay
from .whitened import WhitenedExamples

STEPS, NOISE, LEARNING_RATE = 500, 1.5, 0.003
SENTENCES, HARMLESS_TOKENS = 32, 256  # in a batch, which has so many harmless tokens from each source
HARMLESS_WEIGHT = 20.0


def train_sentence_score(
    sentences: WhitenedExamples, others: WhitenedExamples, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a row [1, width] and its bias. Of `others`, only the harmless tokens are used."""
    generator, width = torch.Generator().manual_seed(seed), sentences.states.shape[2]
    noise = NOISE * torch.randn(NOISES, width, generator=generator).to(sentences.states.device)
    row, bias = torch.zeros_like(noise[:1]).requires_grad_(), noise.new_full((1,), -3).requires_grad_()
    optimiser = torch.optim.Adam([row, bias], fused=True)

    def random_places(count: int, among: int) -> torch.Tensor:
        return torch.randint(among, (count,), generator=generator)

    # By their weights, so that identity terms come often. Every hateful sentence holds one.
    weighted = torch.multinomial(others.harmless_weights, STEPS * HARMLESS_TOKENS, True, generator=generator)
    weighted = weighted.view(STEPS, -1)
    for step in range(STEPS):
        chosen = random_places(SENTENCES, len(sentences.sizes))
        places, owners = sentences.tokens_of(chosen)
        harmless = (
            (sentences, random_places(HARMLESS_TOKENS, len(sentences.harmless))),
            (others, weighted[step]),
        )
        batch = torch.cat(
            [sentences.at(places, step), *(it.at(it.harmless[at], step) for it, at in harmless)]
        )
        margins = torch.cat([it.margins[at] for it, at in harmless])
        batch += noise[random_places(len(batch), NOISES)]
        with torch.enable_grad():
            scores = (batch @ row[0] + bias).cpu()
            loss = missed_loss(scores[: len(owners)], owners, sentences.sizes[chosen], spread=0)
            loss += HARMLESS_WEIGHT * softplus(scores[len(owners) :] + margins).mean()
            row.grad, bias.grad = torch.autograd.grad(loss, (row, bias))
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * warm_up_and_decay((step + 0.5) / STEPS)
        optimiser.step()
    return row.detach(), bias.detach()
