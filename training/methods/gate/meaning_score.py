"""Train the one linear score that flags offensive words by their meaning, which finds words that no list has.

The classifier's other scores remember words. This one cannot, so it also flags what only resembles them: an
identity term, or swearing in the scene. It is therefore corrected, by the change that lowers those tokens'
scores and moves the letterings' scores least.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn.functional import pad

from ...data.token_labels import HARMLESS
from .classifier import TokenClassifier
from .linear_score import LinearScore
from .states import States
from .whitened import MEASURED, StateWhitening, WhitenedExamples

TRAINING = LinearScore(steps=1000, learning_rate=0.002, noise=3.0, harmless_weight=3.0)
# The fields of `Plan` whose harmless tokens the correction lowers, and the weight of each such token.
SPARED = {"swearing": 1, "sentences": 0.2, "mild": 8, "peoples": 8, "terms": 30, "named": 30, "users": 8}
MOST_SPARED = 10_000  # tokens of each
COST, RIDGE, NEWTON_STEPS = 0.003, 0.1, 8
# These are in standard deviations of the harmless tokens' scores.
MARGIN = 0.3  # how far below the threshold a spared token should score
SPREAD = 3.0  # what one is on the scale of the other scores


def train_meaning_score(
    examples: WhitenedExamples,
    states: dict[str, States],
    whitening: StateWhitening,
    threshold_of: Callable[[TokenClassifier], float],
    seed: int,
) -> TokenClassifier:
    """Return a classifier with one row. `threshold_of` calibrates any such classifier."""
    alike = examples._replace(harmless_weights=torch.ones_like(examples.harmless_weights))
    row, bias = TRAINING.train(examples, [alike], seed)
    deviation = (examples.at(_evenly(examples.harmless)) @ row.T).std()
    row, bias = row / deviation, bias / deviation

    first = TokenClassifier(whitening.undo(row, bias), whitening.scale.cpu())
    listed, score = states["listed"], torch.cat([row[0], bias])
    if spared := {name: _highest(first, states[name]) for name in SPARED if name in states}:
        weights = torch.cat([torch.full((len(each),), float(SPARED[name])) for name, each in spared.items()])
        letterings = listed.tokens[_evenly((listed.labels >= HARMLESS).nonzero()[:, 0]), :1]
        tokens, letterings = (whitening.apply(each)[0] for each in ([*spared.values()], [letterings]))
        score += _correction(score, threshold_of(first) - MARGIN, tokens, weights.to(score), letterings)
    return replace(first, rows=SPREAD * whitening.undo(score[None, :-1], score[-1:]))


def _highest(classifier: TokenClassifier, states: States) -> torch.Tensor:
    """Return the harmless states [n, 1, width] that score highest, of any view."""
    tokens = states.tokens.flatten(0, 1)
    harmless = (states.labels < 0).repeat_interleave(states.tokens.shape[1]).nonzero()[:, 0]
    scores = torch.cat([classifier.scores(tokens[part]) for part in harmless.split(4096)])
    return tokens[harmless[scores.argsort(descending=True)[:MOST_SPARED]], None]


def _correction(
    score: torch.Tensor, ceiling: float, spared: torch.Tensor, weights: torch.Tensor, letterings: torch.Tensor
) -> torch.Tensor:
    """Return what to add to a row and its bias, `score` [width + 1], given whitened states [n, width].

    It minimises the mean square of the change in the letterings' scores, plus the squares by which spared
    tokens exceed the ceiling.
    """

    def with_one(states: torch.Tensor) -> torch.Tensor:
        return pad(states.float(), (0, 1), value=1)

    def scores(of: torch.Tensor) -> torch.Tensor:
        return torch.cat([with_one(part) @ of for part in spared.split(4096)])

    moment = RIDGE * torch.eye(len(score), device=score.device)
    for part in map(with_one, letterings.split(4096)):
        moment += part.T @ part / len(letterings)
    excess, change = scores(score) - ceiling, torch.zeros_like(score)
    for step in range(NEWTON_STEPS):
        high = excess + scores(change) > 0
        weighted = (tokens := with_one(spared[high])).T * COST * weights[high]
        best = torch.linalg.solve(moment + weighted @ tokens, -weighted @ excess[high])
        change = change.lerp(best, 0.5 if step else 1)  # whole steps would swing between two sets of tokens
    return change


def _evenly(places: torch.Tensor) -> torch.Tensor:
    return places[:: -(-len(places) // MEASURED)]
