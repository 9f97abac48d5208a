"""Train the classifier that decides whether a token belongs to an offensive word.

A token's score is the largest of many linear scores, one for each borrowed neuron. So for a harmless token
every neuron is inactive, and it gets none of the action. A classifier with a second layer
would leave harmless tokens a small share of the action, which misspells them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import normalize, softplus

from ....core.errors import GlyphsafeError
from ...data.token_labels import HARMLESS, OUT_OF_REACH
from ...engine.runtime import Runtime
from .settings import GateSettings
from .states import States

WORDS, HARMLESS_TOKENS = 128, 768  # in a batch
LEARNING_RATE, DECAY = 0.008, 0.1
HARMLESS_WEIGHT = 2.0  # of the loss on harmless tokens, against 1 for offensive words
ROUND = 150  # steps between two rounds of hard example mining
MARGIN = 3.0  # an example is hard if its score is not so far on the right side of zero
HARD_WORDS, HARD_TOKENS = 3.0, 5.0  # for each example that is sampled uniformly, so many are by hardness
SHARPEST = 1.5  # training takes a soft maximum of the neurons, and sharpens it this far
LONGEST_WORD = 6  # tokens. In anything longer, such as a sentence, not every token is offensive.
NOISES = 16_384  # noise vectors, which are sampled once and reused
# These are shares of the mean variance. Mild whitening generalises best, and survives rounding.
RIDGE, ONE_RIDGE = 0.5, 0.02
MEASURED = 50_000  # the most tokens that the whitening is measured on
CLUSTERED, COMPARED = 3000, 12_000  # the words that give the starting rows, and the tokens they are held to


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


class Shape(NamedTuple):
    """How many linear scores a classifier has, and how they start. Which is best depends on the encoder."""

    neurons: int
    size: float = 2.0  # the standard deviation of a starting score, over harmless tokens
    ridge: float = 1.0  # the larger, the more a starting row keeps to the states' main directions


class _Examples(NamedTuple):
    """Whitened states, and the places of the offensive words and the harmless tokens among them."""

    states: torch.Tensor  # [views, n, width]
    offensive: torch.Tensor  # the places of all the words' tokens, word after word
    sizes: torch.Tensor  # each word's number of tokens
    word_weights: torch.Tensor
    harmless: torch.Tensor  # the places of all other tokens
    harmless_weights: torch.Tensor

    def tokens_of(self, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the places of these words' tokens, and for each token its word's index in `words`."""
        counts, starts = self.sizes[words], (self.sizes.cumsum(0) - self.sizes)[words]
        owners = torch.arange(len(words)).repeat_interleave(counts)
        return self.offensive[
            (starts - counts.cumsum(0) + counts)[owners] + torch.arange(len(owners))
        ], owners

    def first_view(self, places: torch.Tensor) -> torch.Tensor:
        return self.states[0, places].float()


def train_classifiers(
    groups: Sequence[tuple[States, float]],
    shapes: Sequence[Shape],
    settings: GateSettings,
    seed: int,
    runtime: Runtime,
) -> Iterator[TokenClassifier]:
    """Train one of each shape on groups of states, each of which has a weight for its letterings."""
    examples, one, whiten = _examples(groups, runtime.float64_device, torch.Generator().manual_seed(seed))
    for at, shape in enumerate(shapes):
        rows, biases = _trained(examples, shape, settings, seed + at, runtime)
        yield TokenClassifier((rows @ whiten.T + biases[:, None] * one).cpu(), one.cpu())


def _trained(
    examples: _Examples, shape: Shape, settings: GateSettings, seed: int, runtime: Runtime
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows and the biases, for whitened states."""
    device, generator = runtime.float64_device, torch.Generator().manual_seed(seed)
    rows, biases = (each.requires_grad_() for each in _starting_rows(examples, shape, generator))
    states, steps, width = examples.states, settings.classifier_steps, rows.shape[1]
    parameters = [{"params": [rows], "weight_decay": DECAY}, {"params": [biases], "weight_decay": 0}]
    optimiser = torch.optim.AdamW(parameters, fused=True)
    # Noise is data augmentation. Sampling it for each step would double the step's time.
    noise = settings.noise * torch.randn(NOISES, width, generator=generator).to(device)

    @torch.no_grad()
    def scores_of(places: torch.Tensor) -> torch.Tensor:
        parts = (torch.addmm(biases, examples.first_view(part), rows.T) for part in places.split(4096))
        return torch.cat([part.amax(1) for part in parts]).cpu()

    for step in runtime.track(range(steps), "Training the classifier"):
        if not (at := step % ROUND):
            highest = torch.segment_reduce(scores_of(examples.offensive), "max", lengths=examples.sizes)
            words = _batches(examples.word_weights * _hardness(-highest, HARD_WORDS), WORDS, generator)
            hardness = _hardness(scores_of(examples.harmless), HARD_TOKENS)
            harmless = _batches(examples.harmless_weights * hardness, HARMLESS_TOKENS, generator)
        progress, (places, owners) = (step + 0.5) / steps, examples.tokens_of(words[at])
        chosen = torch.cat([places, examples.harmless[harmless[at]]]).to(device)
        jitter = noise.index_select(0, torch.randint(NOISES, chosen.shape, generator=generator).to(device))
        batch = states[step % len(states)].index_select(0, chosen).float().add_(jitter)
        with torch.enable_grad():
            sharpness = SHARPEST**progress
            scores = (sharpness * torch.addmm(biases, batch, rows.T)).logsumexp(1) / sharpness
            own, others = scores[: len(owners)], scores[len(owners) :]
            missed = _missed(own, owners.to(device), examples.sizes[words[at]].to(device), settings.spread)
            # Dividing by the hardness undoes the sampling, so a few mislabelled tokens cannot take over.
            flagged = (softplus(others) / hardness[harmless[at]].to(device)).mean()
            rows.grad, biases.grad = torch.autograd.grad(missed + HARMLESS_WEIGHT * flagged, (rows, biases))
        for group in optimiser.param_groups:
            # Adam moves every weight alike, so a wider row needs smaller steps.
            group["lr"] = LEARNING_RATE * math.sqrt(256 / width) * min(100 * progress, 1, 2 * (1 - progress))
        optimiser.step()
    return rows.detach(), biases.detach()


def _missed(scores: torch.Tensor, owners: torch.Tensor, counts: torch.Tensor, spread: float) -> torch.Tensor:
    """Reward flagging one token of each word and, with the weight `spread`, all of them."""
    top = torch.segment_reduce(scores.detach(), "max", lengths=counts)
    highest = top + torch.zeros_like(top).index_add(0, owners, (scores - top[owners]).exp()).log()
    shares = ((counts <= LONGEST_WORD) / counts)[owners]
    return softplus(-highest).mean() + spread * (shares * softplus(-scores)).sum() / len(counts)


def _starting_rows(
    examples: _Examples, shape: Shape, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return rows that each point at one cluster of offensive tokens, and biases that few others pass.

    From a random start, a few rows take most of the words, and then flag harmless tokens that they never met.
    """
    harmless = examples.first_view(_sample(examples.harmless, MEASURED, generator))
    covariance = torch.cov(harmless.T) + shape.ridge * torch.eye(harmless.shape[1], device=harmless.device)
    mean, whiten = harmless.mean(0), torch.linalg.cholesky(torch.linalg.inv(covariance))

    def directions(states: torch.Tensor) -> torch.Tensor:
        return normalize((states - mean) @ whiten, dim=1)

    # A word's telling token is most like other offensive tokens, and least like harmless ones.
    count = min(CLUSTERED, len(examples.sizes))
    places, owners = examples.tokens_of(torch.multinomial(examples.word_weights, count, generator=generator))
    tokens, owners = directions(examples.first_view(places)), owners.to(mean.device)
    offensive = directions(examples.first_view(_sample(examples.offensive, COMPARED, generator)))
    telling = _likeness(tokens, offensive, skipped=1) - _likeness(tokens, directions(harmless[:COMPARED]))
    best = telling.new_zeros(count).scatter_reduce(0, owners, telling, "amax", include_self=False)
    tokens = tokens[telling == best[owners]]

    order = torch.randperm(max(shape.neurons, len(tokens)), generator=generator)
    centres = tokens[order[: shape.neurons] % len(tokens)]
    for _ in range(15):  # of k-means
        centres = normalize((1e-3 * centres).index_add(0, (tokens @ centres.T).argmax(1), tokens), dim=1)
    rows = centres @ whiten.T
    rows *= shape.size / (harmless @ rows.T).std(0)[:, None]
    return rows, -(harmless @ rows.T).topk(1 + len(harmless) // 5000, 0).values[-1] - 2


def _likeness(tokens: torch.Tensor, others: torch.Tensor, skipped: int = 0) -> torch.Tensor:
    """Return each token's mean cosine with its three nearest neighbours, after the `skipped` nearest."""
    nearest = ((part @ others.T).topk(min(3 + skipped, len(others))).values for part in tokens.split(1024))
    return torch.cat([each[:, -3:].mean(1) for each in nearest])


def _examples(
    groups: Sequence[tuple[States, float]], device: str, generator: torch.Generator
) -> tuple[_Examples, torch.Tensor, torch.Tensor]:
    """Return the examples, and the `one` and the matrix with which they were whitened."""
    labels = torch.cat([states.labels for states, _ in groups])
    weights = torch.cat(
        [torch.where(states.labels >= HARMLESS, float(weight), 1) for states, weight in groups]
    )
    prompts = torch.cat([len(groups) * states.prompts + at for at, (states, _) in enumerate(groups)])
    offensive, harmless = (labels >= 0).nonzero()[:, 0], (labels < 0).nonzero()[:, 0]
    if not len(offensive):
        raise GlyphsafeError(OUT_OF_REACH)
    # A word's tokens are neighbours, and share their prompt and their label.
    sizes = (1000 * prompts + labels)[offensive].unique_consecutive(return_counts=True)[1]
    first = groups[0][0]
    lettering, others = (first.labels == HARMLESS).nonzero()[:, 0], (first.labels < HARMLESS).nonzero()[:, 0]
    sample = torch.cat([_sample(lettering, MEASURED, generator), _sample(others, MEASURED // 4, generator)])
    one, whiten = _whitening(first.tokens[sample].flatten(0, 1).to(device, torch.float32))
    states = _whitened([states.tokens for states, _ in groups], one, whiten)
    word_weights = weights[offensive[sizes.cumsum(0) - sizes]]
    return _Examples(states, offensive, sizes, word_weights, harmless, weights[harmless]), one, whiten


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


def _whitened(groups: Sequence[torch.Tensor], one: torch.Tensor, whiten: torch.Tensor) -> torch.Tensor:
    """Join groups of states [n, views, width], as the classifier is trained on them: [views, n, width]."""
    parts = [part for tokens in groups for part in tokens.split(4096)]
    sizes, (_, views, width) = list(map(len, parts)), parts[0].shape
    states = one.new_empty(views, sum(sizes), width, dtype=torch.float16)
    for part, place in zip(parts, states.split(sizes, 1), strict=True):
        part = part.transpose(0, 1).to(one)
        place.copy_(part @ whiten / (part @ one).clamp(min=0.1)[..., None])
    return states


def _hardness(wrongness: torch.Tensor, share: float) -> torch.Tensor:
    """Return how much more often each example is sampled, given how far its score is on the wrong side."""
    hardness = torch.sigmoid((wrongness + MARGIN) / 1.75) + 1e-6
    return (1 + share * hardness / hardness.mean()) / (1 + share)


def _sample(places: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    return places[torch.randperm(len(places), generator=generator)[:count]]


def _batches(weights: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.multinomial(weights, ROUND * count, True, generator=generator).view(ROUND, count)
