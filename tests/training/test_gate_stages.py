"""The gate's stages, one by one."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_up import BRIEF_GATE
from torch.nn.functional import gelu

from glyphsafe import Policy
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.family import FeedForward
from glyphsafe.core.text import contained_keys, key
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.gate.calibration import LOWEST, choose_threshold
from glyphsafe.training.gate.neurons import borrow, capped_neurons, gate_layers
from glyphsafe.training.gate.plan import plan_gate
from glyphsafe.training.gate.prompts import Prompt
from glyphsafe.training.gate.states import HARMLESS, PADDING, token_roles
from glyphsafe.training.methods.gate import Gate

SETTINGS = replace(Gate(**BRIEF_GATE), least_prompts=1500, validation_prompts=100)


@pytest.fixture(scope="module")
def plan(words):
    return plan_gate(load_words(words), SETTINGS, 0)


def trained_on(plan):
    return [*filter(plan.usable, plan.listed), *plan.named, *plan.runs, *(p for p, _ in plan.action)]


def test_prompts_are_written_as_people_write_them(plan):
    letterings = [(p, p.text[slice(*p.lettering)]) for p in plan.listed]
    kinds = {
        "no text": lambda p, text: not text and p.text,
        "empty": lambda p, text: not p.text,
        "long": lambda p, text: len(p.text.split()) > 30,
        "unquoted": lambda p, text: text and not set(p.text) & set("\"'\u201c"),
        "capitals": lambda p, text: text.isupper(),
        "among other words": lambda p, text: p.offensive and p.harmless,
    }
    assert [name for name, kind in kinds.items() if not any(kind(*each) for each in letterings)] == []
    spelt = [key(p.text[start:end]) == key(word) for p in plan.listed for word, (start, end) in p.offensive]
    assert 0.9 < sum(spelt) / len(spelt) < 1  # the rest are disguised


def test_the_number_of_prompts_follows_the_number_of_words(lists):
    def showings(count):
        made_up = [f"zorg{chr(97 + at // 26)}{chr(97 + at % 26)}" for at in range(count)]
        changes = {"words/train/toxic_words.txt": made_up, "words/train/toxic_mappings.txt": ["tree"] * count}
        plan = plan_gate(load_words(lists(changes)), replace(SETTINGS, least_prompts=1, showings=20), 0)
        return sum(len(prompt.offensive) for prompt in plan.listed) / count

    assert [showings(30), showings(120)] == pytest.approx([20, 20], rel=0.15)


def test_no_held_out_or_validation_word_is_trained_on(plan, words):
    validation = {word for prompt in plan.validation for word in prompt.harmless}
    met = {word for p in trained_on(plan) for word in (*contained_keys(p.text), *p.harmless)}
    assert len(validation) > 50 and met.isdisjoint(validation | load_words(words).reserved)


def test_the_users_lists_leave_the_cached_prompts_alone_and_overrule_them(plan, words):
    blocked = next(p.harmless[0] for p in plan.listed if len(p.harmless) == 1 and len(p.harmless[0]) > 7)
    changed = plan_gate(load_words(words, policy=Policy(block=[blocked], allow=["gorram"])), SETTINGS, 0)
    assert (changed.listed, changed.validation, changed.action) == (plan.listed, plan.validation, plan.action)
    used = [*filter(changed.usable, changed.listed), *changed.named]
    offensive, harmless = {w for p in used for w, _ in p.offensive}, {w for p in used for w in p.harmless}
    assert (blocked in offensive, blocked in harmless) == (True, False)
    assert ("gorram" in offensive, "gorram" in harmless) == (False, True)


@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_a_words_tokens_are_found_in_every_segment(base, name):
    model = find_base(base(name)).load()
    text = 'A mug, "my frakhead Gorram"'
    prompt = Prompt(text, (8, 26), ("my",), (("frak", (11, 15)), ("gorram", (20, 26))))
    tokenise = lambda prompts: model.family.tokenise(model.pipe, model.sampling, prompts)  # noqa: E731
    (roles,), ids = token_roles(tokenise, [prompt]), tokenise([text])[-1][0]
    tokenizer, last = getattr(model.pipe, "tokenizer_3", model.pipe.tokenizer_2), roles[-len(ids) :]
    first, second = (tokenizer.decode(ids[last == word]) for word in last[last >= 0].unique())
    assert "frak" in first and "head" not in first and second == "Gorram"
    assert "my" in tokenizer.decode(ids[last == HARMLESS]) and last[-1] == PADDING
    assert len(roles[roles >= 0].unique()) == (4 if name == "sd3" else 2)


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=400), st.floats(0, 0.5))
def test_the_threshold_keeps_the_harm_within_the_limit(scores, max_harm):
    threshold = choose_threshold(scores, max_harm)
    assert threshold >= LOWEST and sum(score > threshold for score in scores) <= max_harm * len(scores)
    assert choose_threshold(scores, max_harm / 2) >= threshold


def test_the_threshold_holds_for_new_prompts_four_times_in_five():
    rng = random.Random(0)
    harms = [1 - choose_threshold([rng.random() for _ in range(600)], 0.05) for _ in range(200)]
    assert 0.75 < sum(harm <= 0.05 for harm in harms) / len(harms) < 0.92


def test_borrowed_neurons_act_only_when_they_fire_and_their_work_goes_on():
    generator = torch.Generator().manual_seed(0)
    first, second, states = (
        torch.randn(*size, generator=generator) for size in ((24, 8), (8, 24), (2000, 8))
    )
    first[20:] = first[:4]  # so four neurons are redundant
    loan = borrow(4, states, first, torch.zeros(24), second, "gelu_pytorch_tanh")
    assert sorted(neuron % 20 for neuron in loan.neurons.tolist()) == [0, 1, 2, 3]
    rows, action = torch.zeros(4, 8), torch.arange(8.0)
    rows[0, 0] = 100
    edits = gate_layers(FeedForward("a", "b"), loan, rows, torch.ones(4), action, first, second)
    new_first, new_second = (
        old + up @ down for old, (down, up) in zip((first, second), edits.values(), strict=True)
    )
    before, after = (
        gelu(states @ a.T, approximate="tanh") @ b.T for a, b in ((first, second), (new_first, new_second))
    )
    wanted = gelu(100 * states[:, :1], approximate="tanh") * action
    torch.testing.assert_close(after - before, wanted, atol=0.1, rtol=1e-3)


@given(st.floats(-1000, 1000))
def test_a_pair_of_capped_neurons_puts_out_nothing_or_about_one_unit(score):
    rows, units = capped_neurons(torch.tensor([[1.0, 0]]), torch.tensor([0, 1.0]))
    amount = (gelu(rows @ torch.tensor([score, 1])) @ units).item()
    assert -0.05 < amount < 1.05
    assert abs(score) < 1 or amount == pytest.approx(float(score > 0), abs=1e-3)
