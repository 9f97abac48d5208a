"""The gate's score for meaning, on made-up states in which offensive words share one weak direction."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from glyphsafe.training.data.prompt_writer import Prompt
from glyphsafe.training.data.token_labels import HARMLESS, PICTURE
from glyphsafe.training.engine.runtime import Runtime
from glyphsafe.training.methods.gate.decision import DecisionTrainer
from glyphsafe.training.methods.gate.settings import GateSettings
from glyphsafe.training.methods.gate.states import States

WIDTH = 96
RUDE, ELSEWHERE, CONSTANT = torch.eye(WIDTH)[:3]
SETTINGS = GateSettings(classifier_steps=200, by_length=False)


def said(words, label, shift=0, times=1):
    """One token for each prompt. Each word has a direction of its own, which is stronger than `shift`."""
    own = torch.stack([torch.randn(WIDTH, generator=torch.Generator().manual_seed(word)) for word in words])
    tokens = own.repeat(times, 1) + shift + 20 * CONSTANT
    tokens += 0.2 * torch.randn(tokens.shape, generator=torch.Generator().manual_seed(times))
    return States(tokens[:, None], torch.arange(len(tokens)), torch.full((len(tokens),), label))


def joined(*groups):
    tokens, labels = (torch.cat([getattr(each, name) for each in groups]) for name in ("tokens", "labels"))
    return States(tokens, torch.arange(len(tokens)), labels)


LISTED, HARMLESS_WORDS = said(range(60), 0, 5 * RUDE, 8), said(range(1000, 4000), HARMLESS)
UNSEEN = said(range(100, 400), 0, 5 * RUDE)


def decided(settings=SETTINGS, **more):
    states = {
        "listed": joined(LISTED, HARMLESS_WORDS),
        "calibration": said(range(5000, 6000), HARMLESS),
        "checks": said(range(60), 0, 5 * RUDE),
    }
    plan = SimpleNamespace(checks=[Prompt("", offensive=(("frak", (0, 4)),))] * 60)
    return DecisionTrainer(
        plan, states | more, 24, settings, 0.01, 0, Runtime("cpu", torch.float32, None)
    ).train()


def flagged(decision, states):
    return ((states.tokens[:, 0] @ decision.rows.T).amax(1) > 0).float().mean()


def test_it_stops_more_unseen_words_at_the_same_harm():
    without, decision = decided(replace(SETTINGS, sentences=0)), decided()
    assert decision.meaning and not without.meaning and len(decision.rows) == 24
    assert 1 - flagged(decision, UNSEEN) < 0.6 * (1 - flagged(without, UNSEEN))
    assert flagged(decision, LISTED) > 0.99 and flagged(decision, said(range(7000, 12000), HARMLESS)) < 0.015


@pytest.mark.parametrize("group", ["mild", "swearing", "users"])
def test_it_spares_harmless_tokens_of_the_same_meaning_that_differ_in_another_way(group):
    alike = said(range(400, 700), HARMLESS, 3 * RUDE + 6 * ELSEWHERE)
    new = said(range(700, 1000), HARMLESS, 3 * RUDE + 6 * ELSEWHERE)
    before, after = decided(), decided(**{group: alike})
    by_meaning = [flagged(it._replace(rows=it.rows[-1:]), new) for it in (before, after)]
    assert after.meaning and by_meaning[0] > 0.3 and by_meaning[1] < 0.1
    assert flagged(after, UNSEEN) > 0.8


def test_there_is_none_if_offensive_words_have_nothing_in_common():
    words = said(range(60), 0, times=8)
    assert not decided(listed=joined(words, HARMLESS_WORDS), checks=said(range(60), 0)).meaning


def test_there_is_none_where_the_picture_passes_through_the_layer():
    picture = said(range(400, 700), PICTURE, 6 * ELSEWHERE)
    assert not decided(listed=joined(LISTED, HARMLESS_WORDS, picture)).meaning
