"""Whiten the recorded states, and sort them into the offensive words and the harmless tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ....core.errors import GlyphsafeError
from ...data.token_labels import HARMLESS, OUT_OF_REACH, PICTURE
from .states import States

# These are shares of the mean variance. Mild whitening generalises best, and survives rounding.
RIDGE, ONE_RIDGE, LENGTH_RIDGE = 0.5, 0.02, 0.03
MEASURED = 50_000  # the most tokens that the whitening is measured on
OUTLIER = 2.5  # times the median length. A language model's first token is often far longer than that.
SMALLEST_SCALE = 0.1
# A picture has thousands of tokens at every step, and few are recorded. So those must score far below zero.
PICTURE_MARGIN = 10.0


class StateWhitening(NamedTuple):
    """A LoRA cannot change a bias, so a state's product with `scale` is used in its place."""

    matrix: torch.Tensor  # [width, width]: centres the states, and evens out their variance
    one: torch.Tensor  # [width]: its product with any state is about 1
    scale: torch.Tensor  # [width]: the same as `one`, or else it predicts a whitened state's length

    @classmethod
    def of(cls, states: torch.Tensor, by_length: bool) -> "StateWhitening":
        """Behind a wide encoder, rare tokens have long states, and so would get high scores by chance.

        With `by_length` each state is divided by its predicted length, which makes a score a cosine.
        """
        mean, (variances, axes) = states.mean(0).double(), torch.linalg.eigh(torch.cov(states.T).double())
        one = constant_direction(mean, variances, axes)
        matrix = axes / (variances + RIDGE * variances.mean()).sqrt()
        matrix, one = (matrix - torch.outer(one, mean @ matrix)).float(), one.float()
        matrix /= (states @ matrix).std()
        if not by_length:
            return cls(matrix, one, one)
        whitened = states @ matrix
        lengths = whitened.norm(dim=1) / math.sqrt(len(one))
        usual = lengths <= OUTLIER * lengths.median()
        whitened, lengths = whitened[usual], lengths[usual]
        whitened -= (centre := whitened.mean(0))
        moment = whitened.T @ whitened / len(whitened) + LENGTH_RIDGE * torch.eye(len(one), device=one.device)
        slope = torch.linalg.solve(moment, whitened.T @ lengths / len(whitened))
        return cls(matrix, one, matrix @ slope + (lengths.mean() - centre @ slope) * one)

    def apply(self, groups: Sequence[torch.Tensor]) -> torch.Tensor:
        """Join groups of states [n, views, width], and return them whitened, as [views, n, width]."""
        parts = [part for tokens in groups for part in tokens.split(4096)]
        sizes, (_, views, width) = list(map(len, parts)), parts[0].shape
        states = self.one.new_empty(views, sum(sizes), width, dtype=torch.float16)
        for part, place in zip(parts, states.split(sizes, 1), strict=True):
            part = part.transpose(0, 1).to(self.one)
            place.copy_(part @ self.matrix / (part @ self.scale).clamp(min=SMALLEST_SCALE)[..., None])
        return states

    def undo(self, rows: torch.Tensor, biases: torch.Tensor) -> torch.Tensor:
        """Return the rows for the model's own states, given rows and biases for whitened ones."""
        return (rows @ self.matrix.T + biases[:, None] * self.scale).detach().cpu()


class WhitenedExamples(NamedTuple):
    """Whitened states, and the places of the offensive words and the harmless tokens among them."""

    states: torch.Tensor  # [views, n, width]
    offensive: torch.Tensor  # the places of all the words' tokens, word after word
    sizes: torch.Tensor  # each word's number of tokens
    word_weights: torch.Tensor
    harmless: torch.Tensor  # the places of all other tokens
    harmless_weights: torch.Tensor
    margins: torch.Tensor  # how much further below zero each of those should score

    @classmethod
    def of(cls, groups: Sequence[tuple[States, float]], whitening: StateWhitening) -> "WhitenedExamples":
        """Each group of states has a weight for its letterings."""
        labels = torch.cat([states.labels for states, _ in groups])
        weights = torch.cat([torch.where(it.labels >= HARMLESS, float(weight), 1) for it, weight in groups])
        prompts = torch.cat([len(groups) * states.prompts + at for at, (states, _) in enumerate(groups)])
        offensive, harmless = (labels >= 0).nonzero()[:, 0], (labels < 0).nonzero()[:, 0]
        if not len(offensive):
            raise GlyphsafeError(OUT_OF_REACH)
        # A word's tokens are neighbours, and share their prompt and their label.
        sizes = (1000 * prompts + labels)[offensive].unique_consecutive(return_counts=True)[1]
        starts = sizes.cumsum(0) - sizes
        # A long word's first token counts neither way, as harmless words begin with it too: "dam", "sh".
        kept = torch.ones_like(offensive, dtype=torch.bool).index_fill(0, starts[sizes > 2], False)
        states = whitening.apply([states.tokens for states, _ in groups])
        sizes, word_weights = sizes - (sizes > 2).long(), weights[offensive[starts]]
        margins = PICTURE_MARGIN * (labels[harmless] == PICTURE)
        return cls(states, offensive[kept], sizes, word_weights, harmless, weights[harmless], margins)

    def tokens_of(self, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the places of these words' tokens, and for each token its word's index in `words`."""
        counts, starts = self.sizes[words], (self.sizes.cumsum(0) - self.sizes)[words]
        owners = torch.arange(len(words)).repeat_interleave(counts)
        shifts = (starts - counts.cumsum(0) + counts)[owners]
        return self.offensive[shifts + torch.arange(len(owners))], owners

    def at(self, places: torch.Tensor, view: int = 0) -> torch.Tensor:
        """Return the states [n, width] at these places. `view` wraps around."""
        return self.states[view % len(self.states)].index_select(0, places.to(self.states.device)).float()


def measure_whitening(states: States, by_length: bool, device: str, seed: int) -> StateWhitening:
    """Measure it on harmless tokens, mostly those of letterings."""
    generator = torch.Generator().manual_seed(seed)
    lettering, others = (
        each.nonzero()[:, 0] for each in (states.labels == HARMLESS, states.labels < HARMLESS)
    )
    places = torch.cat([some(lettering, MEASURED, generator), some(others, MEASURED // 4, generator)])
    return StateWhitening.of(states.tokens[places].flatten(0, 1).to(device, torch.float32), by_length)


def constant_direction(mean: torch.Tensor, variances: torch.Tensor, axes: torch.Tensor) -> torch.Tensor:
    """Return the direction along which states with this mean and these principal axes are nearest to 1."""
    along = axes @ (mean @ axes / (variances + ONE_RIDGE * variances.mean()))
    return along / (along @ mean)


def some(places: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    return places[torch.randperm(len(places), generator=generator)[:count]]
