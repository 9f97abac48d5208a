"""Train the classifier that decides whether a token belongs to an offensive word.

A token's score is the largest of many linear scores, one for each borrowed neuron. So for a harmless token
every neuron is inactive, and it gets none of the action. A classifier with a second layer
scores about as well, but leaves harmless tokens a small share of the action, which misspells them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import softplus

from ....core.errors import GlyphsafeError
from ...data.token_labels import HARMLESS, OUT_OF_REACH
from ...engine.runtime import Runtime
from .settings import GateSettings
from .states import States

WORDS, HARMLESS_TOKENS, OTHER_TOKENS = 128, 1024, 320  # in a batch
LEARNING_RATE, DECAY = 0.025, 0.25
NAMED_WEIGHT = 4.0  # how much more often a prompt for the user's own words is sampled
ROUND = 500  # steps between two rounds of hard example mining
MARGIN = 3.0  # an example is hard if its score is not so far on the right side of zero
# For each example that is sampled uniformly, this many are sampled by hardness:
HARD_WORDS, HARD_TOKENS, HARD_SCENE = 1.5, 0.2, 2.0
SHARPEST = 1.5  # training takes a soft maximum of the neurons, and sharpens it this far
NOISES = 16_384  # noise vectors, which are sampled once and reused
# These are shares of the mean variance. Mild whitening generalises best, and survives rounding.
RIDGE, ONE_RIDGE = 2.0, 0.02
MEASURED = 50_000  # the most tokens that the whitening is measured on


@dataclass(frozen=True)
class TokenClassifier:
    """A LoRA cannot change a bias. `one`, whose product with any state is about 1, is used in its place."""

    rows: torch.Tensor  # [neurons, width]
    one: torch.Tensor  # [width]

    def scores(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the score of each state [..., width]. A token is flagged if that is above the threshold."""
        states = tokens.to(self.rows)
        return (states @ self.rows.T).amax(-1) / (states @ self.one).clamp(min=0.1)

    def at(self, threshold: float) -> torch.Tensor:
        """Return rows whose product with a state is positive only above `threshold`."""
        return self.rows - threshold * self.one


def train_classifier(
    listed: States, named: States | None, neurons: int, settings: GateSettings, seed: int, runtime: Runtime
) -> TokenClassifier:
    """Train `neurons` linear scores on the listed words' states, and on those of the user's own words."""
    device, generator = runtime.float64_device, torch.Generator().manual_seed(seed)
    tokens, bags, weights, labels = _joined([(listed, 1.0), *([(named, NAMED_WEIGHT)] if named else [])])
    if not (labels >= 0).any():
        raise GlyphsafeError(OUT_OF_REACH)
    harmless, others = (labels == HARMLESS).nonzero()[:, 0], (labels < HARMLESS).nonzero()[:, 0]
    harmless = harmless if len(harmless) else others
    sample = torch.cat([_sample(harmless, MEASURED, generator), _sample(others, MEASURED // 4, generator)])
    one, whiten = _whitening(tokens[sample].flatten(0, 1).to(device, torch.float32))
    states = _whitened(tokens, one, whiten)

    # A word's tokens are neighbours, so a word is its first token's place and a count.
    offensive = (labels >= 0).nonzero()[:, 0]
    sizes = bags[offensive].unique_consecutive(return_counts=True)[1]
    starts = sizes.cumsum(0) - sizes
    steps, width = settings.classifier_steps, states.shape[-1]

    rows = (
        (2 * torch.randn(neurons, width, generator=generator) / math.sqrt(width)).to(device).requires_grad_()
    )
    biases = torch.full((neurons,), -math.log(neurons), device=device, requires_grad=True)
    groups = [{"params": [rows], "weight_decay": DECAY}, {"params": [biases], "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, fused=True)
    # Noise is data augmentation. Sampling it for each step would double the step's time.
    noise = settings.noise * torch.randn(NOISES, width, generator=generator).to(device)

    @torch.no_grad()
    def scores_of(places: torch.Tensor) -> torch.Tensor:
        parts = (torch.addmm(biases, states[0, part].float(), rows.T) for part in places.split(4096))
        return torch.cat([part.amax(1) for part in parts]).cpu()

    for step in runtime.track(range(steps), "Training the classifier"):
        if not (at := step % ROUND):
            highest = torch.segment_reduce(scores_of(offensive), "max", lengths=sizes)
            drawn_words = _batches(
                weights[offensive[starts]] * _hardness_weights(-highest, HARD_WORDS), WORDS, generator
            )
            chances = weights[harmless] * _hardness_weights(scores_of(harmless), HARD_TOKENS)
            drawn_harmless = harmless[_batches(chances, HARMLESS_TOKENS, generator)]
            drawn_others = others[
                _batches(
                    weights[others] * _hardness_weights(scores_of(others), HARD_SCENE),
                    OTHER_TOKENS,
                    generator,
                )
            ]
        progress, counts = (step + 0.5) / steps, sizes[drawn_words[at]]
        owners = torch.arange(WORDS).repeat_interleave(counts)
        places = (starts[drawn_words[at]] - counts.cumsum(0) + counts)[owners] + torch.arange(len(owners))
        chosen = torch.cat([offensive[places], drawn_harmless[at], drawn_others[at]]).to(device)
        jitter = noise.index_select(0, torch.randint(NOISES, chosen.shape, generator=generator).to(device))
        batch = states[step % len(states)].index_select(0, chosen).float().add_(jitter)
        with torch.enable_grad():
            sharpness = SHARPEST**progress
            scores = (sharpness * torch.addmm(biases, batch, rows.T)).logsumexp(1) / sharpness
            loss = _loss(scores, owners.to(device), counts.to(device), settings.spread)
            rows.grad, biases.grad = torch.autograd.grad(loss, (rows, biases))
        for group in optimiser.param_groups:
            # Adam moves every weight alike, so a wider row needs smaller steps.
            group["lr"] = LEARNING_RATE * math.sqrt(192 / width) * min(100 * progress, 1, 2 * (1 - progress))
        optimiser.step()
    return TokenClassifier((rows @ whiten.T + biases[:, None] * one).detach().cpu(), one.cpu())


def _loss(scores: torch.Tensor, owners: torch.Tensor, counts: torch.Tensor, spread: float) -> torch.Tensor:
    """Reward flagging one token of each word and, with the weight `spread`, all of them. Penalise others."""
    own, others = scores[: len(owners)], scores[len(owners) :]
    top = torch.segment_reduce(own.detach(), "max", lengths=counts)
    highest = top + torch.zeros_like(top).index_add(0, owners, (own - top[owners]).exp()).log()
    missed = softplus(-highest).mean() + spread * (softplus(-own) / counts[owners]).sum() / len(counts)
    return missed + softplus(others).sum() / HARMLESS_TOKENS


def _joined(groups: Sequence[tuple[States, float]]) -> tuple[torch.Tensor, ...]:
    """Return all the tokens, a number that those of one word share, their weights and their labels."""
    columns = [
        (
            s.tokens,
            (len(groups) * s.prompts + at) * 1000 + s.labels,
            torch.full(s.labels.shape, weight),
            s.labels,
        )
        for at, (s, weight) in enumerate(groups)
    ]
    return tuple(map(torch.cat, zip(*columns, strict=True)))


def constant_direction(mean: torch.Tensor, variances: torch.Tensor, axes: torch.Tensor) -> torch.Tensor:
    """Return the direction along which states with this mean and these principal axes are nearest to 1."""
    along = axes @ (mean @ axes / (variances + ONE_RIDGE * variances.mean()))
    return along / (along @ mean)


def _whitening(states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `one`, and a matrix that centres the states and evens out their variance."""
    mean, (variances, axes) = states.mean(0).double(), torch.linalg.eigh(torch.cov(states.T).double())
    one = constant_direction(mean, variances, axes)
    whiten = axes / (variances + RIDGE * variances.mean()).sqrt()
    whiten = (whiten - torch.outer(one, mean @ whiten)).float()
    return one.float(), whiten / (states @ whiten).std()


def _whitened(tokens: torch.Tensor, one: torch.Tensor, whiten: torch.Tensor) -> torch.Tensor:
    """Return states [n, views, width] as the classifier is trained on them: [views, n, width]."""
    states = one.new_empty(tokens.transpose(0, 1).shape, dtype=torch.float16)
    for part, place in zip(tokens.split(4096), states.split(4096, 1), strict=True):
        part = part.transpose(0, 1).to(one)
        place.copy_(part @ whiten / (part @ one).clamp(min=0.1)[..., None])
    return states


def _hardness_weights(wrongness: torch.Tensor, share: float) -> torch.Tensor:
    """Return how much more often each example is sampled, given how far its score is on the wrong side."""
    hardness = torch.sigmoid((wrongness + MARGIN) / 2) + 1e-6
    return 1 + share * hardness / hardness.mean()


def _sample(places: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    return places[torch.randperm(len(places), generator=generator)[:count]]


def _batches(weights: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.multinomial(weights, ROUND * count, True, generator=generator).view(ROUND, count)
