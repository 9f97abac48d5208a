"""The gate's classifier, on made-up hidden states."""

import pytest
import torch
from torch.nn.functional import normalize

from glyphsafe.training.data.token_labels import HARMLESS, SCENE
from glyphsafe.training.engine.runtime import Runtime
from glyphsafe.training.methods.gate.classifier import TokenClassifier, WordTrainer
from glyphsafe.training.methods.gate.settings import GateSettings
from glyphsafe.training.methods.gate.states import States
from glyphsafe.training.methods.gate.whitened import StateWhitening, WhitenedExamples

WIDTH = 48
MEAN = 20 * torch.eye(WIDTH)[0]


def noise(count, seed):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def test_a_long_words_first_token_is_neither_offensive_nor_harmless():
    labels = torch.tensor([SCENE, 0, 0, 0, HARMLESS, 1, 1, 0])
    states = States((MEAN + noise(8, 0))[:, None], torch.tensor([0] * 7 + [1]), labels)
    examples = WhitenedExamples.of([(states, 3)], StateWhitening.of(MEAN + noise(500, 1), by_length=False))
    assert examples.offensive.tolist() == [2, 3, 5, 6, 7] and examples.sizes.tolist() == [2, 2, 1]
    assert examples.harmless.tolist() == [0, 4] and examples.harmless_weights.tolist() == [1, 3]


@pytest.mark.parametrize("by_length", [False, True])
def test_rows_score_the_models_states_as_they_did_the_whitened_ones(by_length):
    """Half of the states are three times as long, and channel 1 tells which."""
    long = torch.arange(4000) % 2
    states = MEAN + noise(4000, 0) * (1 + 2 * long[:, None])
    states[:, 1] = 10 * long
    whitening, rows, biases = StateWhitening.of(states, by_length), noise(3, 1), torch.tensor([1.0, -2, 0])
    (whitened,) = whitening.apply([states[:, None]]).float()
    scores = TokenClassifier(whitening.undo(rows, biases), whitening.scale).scores(states)
    assert torch.allclose(scores, (whitened @ rows.T + biases).amax(1), atol=0.05)
    ratio = whitened[1::2].norm(dim=1).mean() / whitened[::2].norm(dim=1).mean()
    assert abs(ratio - 1) < 0.15 if by_length else ratio > 2


@pytest.mark.parametrize("steps", [1, 400])
def test_pruning_leaves_the_scores_asked_for_and_they_cover_more_words_than_their_number(steps):
    centres = 10 * normalize(noise(12, 0), dim=1)
    offensive, harmless = (MEAN + centres.repeat(20, 1) + 0.3 * noise(240, 1)), MEAN + noise(3000, 2)
    labels = torch.tensor([0] * 240 + [HARMLESS] * 3000)
    states = States(torch.cat([offensive, harmless])[:, None], torch.arange(len(labels)), labels)
    whitening = StateWhitening.of(harmless, by_length=False)
    trainer = WordTrainer(
        WhitenedExamples.of([(states, 1)], whitening), 5, GateSettings(classifier_steps=steps), 0
    )
    classifier = TokenClassifier(
        whitening.undo(*trainer.train(Runtime("cpu", torch.float32, None))), whitening.scale
    )
    assert len(classifier.rows) == 5
    if steps > 1:
        assert classifier.scores(MEAN + centres).min() > classifier.scores(MEAN + noise(2000, 3)).quantile(
            0.995
        )
