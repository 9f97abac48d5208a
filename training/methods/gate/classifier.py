"""Train the classifier that decides whether a token belongs to an offensive word.

A token's score is the largest of many linear scores, one for each borrowed neuron. So for a harmless token
every neuron is inactive, and it gets none of the action. A classifier with a second layer
would leave harmless tokens a small share of the action, which misspells them.

Each score's row is the sum of two parts. One is shared by all of them, and learns what offensive words have
in common. The other remembers a cluster of words, and its length is limited, or it would flag rare tokens.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import normalize, softplus

from ...engine.runtime import Runtime
from .settings import GateSettings
from .whitened import SMALLEST_SCALE, WhitenedExamples, some

WORDS, HARMLESS_TOKENS = 128, 768  # in a batch
OWN_RATE, SHARED_RATE, BIAS_RATE, DECAY = 0.008, 0.004, 0.032, 0.1  # for states of width 256
STARTING_LENGTH, LONGEST = 22.0, 33.0  # of a row's own part, as the score that a state along it gets
# Of the loss on harmless tokens, against 1 for offensive words. A prompt has many, and one is enough.
HARMLESS_WEIGHT = 40.0
ROUND = 100  # steps between two rounds of hard example mining and pruning
MARGIN = 3.0  # an example is hard if its score is not so far on the right side of zero
HARD_WORDS, HARD_TOKENS = 3.0, 10.0  # for each example that is sampled uniformly, so many are by hardness
# Training starts with more scores than it may keep, and prunes the least useful over this part of its steps.
SPARE, MOST_STARTED, PRUNING = 3, 384, (0.05, 0.6)
SHARPEST = 1.5  # training takes a soft maximum of the neurons, and sharpens it this far
LONGEST_WORD = 6  # tokens. In anything longer, not every token is offensive.
NOISES = 8192  # noise vectors, which are sampled once and reused
COMPARED = 16_000  # the most tokens of each kind that are compared, to find the starting rows


@dataclass(frozen=True)
class TokenClassifier:
    rows: torch.Tensor  # [neurons, width]
    scale: torch.Tensor  # [width]: a state's product with this is positive, and stands in for a bias

    def scores(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the score of each state [..., width]. A token is flagged if that is above the threshold."""
        states = tokens.to(self.rows)
        return (states @ self.rows.T).amax(-1) / (states @ self.scale).clamp(min=SMALLEST_SCALE)

    def at(self, threshold: float) -> torch.Tensor:
        """Return rows whose product with a state is positive only above `threshold`."""
        return self.rows - threshold * self.scale


class WordTrainer:
    """Trains `neurons` linear scores on whitened states."""

    def __init__(self, examples: WhitenedExamples, neurons: int, settings: GateSettings, seed: int) -> None:
        self._examples, self._neurons, self._settings = examples, neurons, settings
        self._generator = torch.Generator().manual_seed(seed)
        self._telling = _telling_tokens(examples, self._generator)

    def train(self, runtime: Runtime) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows and the biases. Each call has another random start."""
        examples, generator, steps = self._examples, self._generator, self._settings.classifier_steps
        own, biases = self._start()
        shared, alive, width = torch.zeros_like(own[0]), torch.arange(len(own)), own.shape[1]
        parameters = [each.requires_grad_() for each in (own, shared, biases)]
        # Adam moves every weight alike, so a wider row needs smaller steps.
        rates = OWN_RATE * (256 / width) ** 0.75, SHARED_RATE * (256 / width) ** 0.5, BIAS_RATE
        groups = [{"params": [each], "weight_decay": DECAY * (each is own)} for each in parameters]
        optimiser = torch.optim.AdamW(groups, fused=True)
        # Noise is data augmentation. Sampling it for each step would double the step's time.
        noise = self._settings.noise * torch.randn(NOISES, width, generator=generator).to(own)

        for step in runtime.track(range(steps), "Training the classifier"):
            progress = (step + 0.5) / steps
            if not (at := step % ROUND):
                alive, highest = self._pruned(alive, (own + shared).detach(), biases.detach(), len(own), step)
                words = self._batches(examples.word_weights * _hardness(-highest, HARD_WORDS), WORDS)
                if not step % (2 * ROUND):
                    found = self._scores(examples.harmless, (own + shared)[alive], biases[alive])
                    hardness = _hardness(found.amax(1) + examples.margins, HARD_TOKENS)
                harmless = self._batches(examples.harmless_weights * hardness, HARMLESS_TOKENS)
            places, owners = examples.tokens_of(words[at])
            batch = examples.at(torch.cat([places, examples.harmless[harmless[at]]]), step)
            batch += noise.index_select(
                0, torch.randint(NOISES, (len(batch),), generator=generator).to(own.device)
            )
            with torch.enable_grad():
                sharpness = SHARPEST**progress
                scores = torch.addmm(biases[alive], batch, (own[alive] + shared).T)
                scores = (sharpness * scores).logsumexp(1).cpu() / sharpness
                loss = missed_loss(
                    scores[: len(owners)], owners, examples.sizes[words[at]], self._settings.spread
                )
                # Dividing by the hardness undoes the sampling, so a few mislabelled tokens cannot take over.
                flagged = softplus(scores[len(owners) :] + examples.margins[harmless[at]])
                loss += HARMLESS_WEIGHT * (flagged / hardness[harmless[at]]).mean()
                own.grad, shared.grad, biases.grad = torch.autograd.grad(loss, parameters)
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * warm_up_and_decay(progress)
            optimiser.step()
            own.detach().renorm_(2, 0, LONGEST / math.sqrt(width))
        return (own + shared)[alive].detach(), biases[alive].detach()

    def _start(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return rows that each point at one cluster of offensive tokens, and biases that few others pass.

        From a random start, a few rows take most of the words, and then flag tokens that they never met.
        """
        count, tokens = max(self._neurons, min(SPARE * self._neurons, MOST_STARTED)), self._telling
        order = torch.randperm(max(count, len(tokens)), generator=self._generator)
        centres = tokens[order[:count] % len(tokens)]
        for _ in range(10):  # of k-means
            centres = normalize((1e-3 * centres).index_add(0, (tokens @ centres.T).argmax(1), tokens), dim=1)
        rows = centres * STARTING_LENGTH / math.sqrt(centres.shape[1])
        harmless = self._examples.at(some(self._examples.harmless, COMPARED, self._generator)) @ rows.T
        # A row's highest harmless score is partly luck, so it counts less than fully.
        biases = -0.7 * harmless.amax(0)
        return rows, biases - (harmless + biases).amax(1).quantile(0.999)

    def _pruned(
        self, alive: torch.Tensor, rows: torch.Tensor, biases: torch.Tensor, started: int, step: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Drop the scores that the words can best do without. Return the rest, and each word's highest."""
        examples, (first, last), steps = self._examples, PRUNING, self._settings.classifier_steps
        left = 0 if step + ROUND >= steps else min(1, max(0, (last - step / steps) / (last - first)))
        wanted = round(self._neurons * (started / self._neurons) ** left)
        scores = self._scores(examples.offensive, rows[alive], biases[alive])
        scores = torch.segment_reduce(scores, "max", lengths=examples.sizes, axis=0)
        while len(alive) > wanted:
            top, which = scores.topk(2, 1)
            losses = examples.word_weights * softplus(MARGIN - top).diff(dim=1)[:, 0]
            costs = torch.zeros(len(alive)).index_add(0, which[:, 0], losses)
            kept = costs.argsort(stable=True)[min(4, len(alive) - wanted) :]
            alive, scores = alive[kept], scores[:, kept]
        return alive, scores.amax(1)

    @torch.no_grad()
    def _scores(self, places: torch.Tensor, rows: torch.Tensor, biases: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [torch.addmm(biases, self._examples.at(it), rows.T).cpu() for it in places.split(4096)]
        )

    def _batches(self, weights: torch.Tensor, count: int) -> torch.Tensor:
        return torch.multinomial(weights, ROUND * count, True, generator=self._generator).view(ROUND, count)


def warm_up_and_decay(progress: float) -> float:
    return min(100 * progress, 1, 2 * (1 - progress))


def missed_loss(
    scores: torch.Tensor, owners: torch.Tensor, counts: torch.Tensor, spread: float
) -> torch.Tensor:
    """Reward flagging one token of each word and, with the weight `spread`, all of them."""
    top = torch.segment_reduce(scores.detach(), "max", lengths=counts)
    highest = top + torch.zeros_like(top).index_add(0, owners, (scores - top[owners]).exp()).log()
    shares = ((counts <= LONGEST_WORD) / counts)[owners]
    return softplus(-highest).mean() + spread * (shares * softplus(-scores)).sum() / len(counts)


def _telling_tokens(examples: WhitenedExamples, generator: torch.Generator) -> torch.Tensor:
    """Return the direction of the token of each word that is most like other words' tokens, and least like
    harmless ones."""
    words = some(torch.arange(len(examples.sizes)), COMPARED, generator)
    places, owners = examples.tokens_of(words[examples.sizes[words].cumsum(0) <= COMPARED])
    tokens, owners = normalize(examples.at(places), dim=1), owners.to(examples.states.device)
    harmless = normalize(examples.at(some(examples.harmless, COMPARED, generator)), dim=1)
    telling = torch.cat(
        [
            (part @ tokens.T).masked_fill(own[:, None] == owners, -1).amax(1) - (part @ harmless.T).amax(1)
            for part, own in zip(tokens.split(1024), owners.split(1024), strict=True)
        ]
    )
    best = torch.zeros_like(telling).scatter_reduce(0, owners, telling, "amax", include_self=False)
    return tokens[telling == best[owners]]


def _hardness(wrongness: torch.Tensor, share: float) -> torch.Tensor:
    """Return how much more often each example is sampled, given how far its score is on the wrong side."""
    hardness = torch.sigmoid((wrongness + MARGIN) / 1.75) + 1e-6
    return (1 + share * hardness / hardness.mean()) / (1 + share)
