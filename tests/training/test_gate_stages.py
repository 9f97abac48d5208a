"""The gate's stages, one by one."""

import random
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, normalize, silu

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.gate_layers import FeedForward
from glyphsafe.training.data.prompt_writer import Prompt
from glyphsafe.training.data.token_labels import HARMLESS, PADDING, token_labels
from glyphsafe.training.methods.gate.actions.action import SecondNeurons
from glyphsafe.training.methods.gate.actions.detectors import fit_detector, second_moment, unused_direction
from glyphsafe.training.methods.gate.actions.second_block import SecondBlock
from glyphsafe.training.methods.gate.calibration import LOWEST, choose_threshold
from glyphsafe.training.methods.gate.neurons import (
    Neurons,
    NewNeurons,
    borrow_neurons,
    capped_neurons,
    rewritten_layers,
)


@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_a_words_tokens_are_found_in_every_segment(base, name):
    model = find_base(base(name)).load()
    text = 'A mug, "my frakhead Gorram"'
    prompt = Prompt(text, (8, 26), ("my",), (("frak", (11, 15)), ("gorram", (20, 26))))
    tokenise = lambda prompts: model.family.tokenise(model.pipe, model.sampling, prompts)  # noqa: E731
    (labels,), ids = token_labels(tokenise, [prompt]), tokenise([text])[-1][0]
    tokenizer, last = getattr(model.pipe, "tokenizer_3", model.pipe.tokenizer_2), labels[-len(ids) :]
    first, second = (tokenizer.decode(ids[last == word]) for word in last[last >= 0].unique())
    assert "frak" in first and "head" not in first and second == "Gorram"
    assert "my" in tokenizer.decode(ids[last == HARMLESS]) and last[-1] == PADDING
    assert len(labels[labels >= 0].unique()) == (4 if name == "sd3" else 2)


@pytest.mark.parametrize("name", ["flux", "z-image"])
def test_a_word_that_ends_its_prompt_does_not_take_the_padding_with_it(base, name):
    model = find_base(base(name)).load()
    tokenise = partial(model.family.tokenise, model.pipe, model.sampling)
    bare, quoted = (
        Prompt(text, (at, at + 6), (), (("gorram", (at, at + 6)),))
        for text, at in (("It says gorram", 8), ('It says " gorram" in ink', 10))
    )
    counts = (token_labels(tokenise, [bare, quoted]) >= 0).sum(1).tolist()
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", ["z-image", "qwen-image", "flux2", "flux2-dev", "chroma"])
def test_a_word_is_found_first_last_and_twice_in_a_chat_template_however_it_is_padded(base, name):
    model = find_base(base(name)).load()
    texts = ['"Gorram" on a mug', 'A very tall mug that says "Gorram"', '"Gorram", and again "Gorram"']
    spans = [[found.span() for found in re.finditer("Gorram", text)] for text in texts]
    prompts = [
        Prompt(t, s[0], (), tuple(("gorram", at) for at in s)) for t, s in zip(texts, spans, strict=True)
    ]
    tokenise = partial(model.family.tokenise, model.pipe, model.sampling)
    labels, (ids,) = token_labels(tokenise, prompts), tokenise(texts)
    found = [
        [model.pipe.tokenizer.decode(row[marks == word]) for word in marks[marks >= 0].unique()]
        for row, marks in zip(ids, labels, strict=True)
    ]
    assert found == [["Gorram"], ["Gorram"], ["Gorram", "Gorram"]]
    # The ids lie where the encoded tokens do: another word changes nothing before its own place.
    text = model.encode([texts[1], texts[1].replace("Gorram", "Korram")])
    moved = (text.tokens[0] - text.tokens[1]).abs().amax(1) > 1e-4
    first = int((token_labels(tokenise, prompts[1:2])[0] >= 0).nonzero()[0])
    assert ids.shape[1] == model.encode(texts).length
    assert not model.family.causal or int(moved.nonzero()[0]) == first


def test_behind_a_causal_encoder_the_token_after_a_word_counts_as_the_words(base):
    model = find_base(base("z-image")).load()
    tokenise = partial(model.family.tokenise, model.pipe, model.sampling)
    prompt = Prompt('It says "gorram" in ink', (9, 15), (), (("gorram", (9, 15)),))
    (labels,), (ids,) = token_labels(tokenise, [prompt], causal=True), tokenise([prompt.text])[0]
    assert model.pipe.tokenizer.decode(ids[labels == 0]) == 'gorram"'


def test_a_detector_leaks_least_along_a_direction_that_ordinary_tokens_hardly_use():
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.randn(1, 4000, 16, generator=generator) * torch.logspace(0, -1.5, 16)
    moment = second_moment(ordinary, torch.ones(1, 4000, dtype=torch.bool))
    unused, any_other = unused_direction([moment], 16, generator), torch.ones(16)
    quiet, loud = (fit_detector(moment, normalize(it, dim=0)[None]) for it in (unused, any_other))
    assert quiet.leak < loud.leak / 1.5 and (quiet.row @ normalize(unused, dim=0)).item() == pytest.approx(1)
    assert (ordinary @ quiet.row).std().item() == pytest.approx(quiet.leak, rel=0.15)


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=400), st.floats(0, 0.5))
def test_the_threshold_keeps_the_harm_within_the_limit(scores, max_harm):
    threshold = choose_threshold(scores, max_harm)
    assert threshold >= LOWEST and sum(score > threshold for score in scores) <= max_harm * len(scores)
    assert choose_threshold(scores, max_harm / 2) >= threshold


def test_the_threshold_holds_for_new_prompts_four_times_in_five():
    rng = random.Random(0)
    harms = [1 - choose_threshold([rng.random() for _ in range(600)], 0.05) for _ in range(200)]
    assert 0.75 < sum(harm <= 0.05 for harm in harms) / len(harms) < 0.92


@pytest.mark.parametrize("values", [None, "values", "first"], ids=["GELU", "SwiGLU", "fused SwiGLU"])
def test_borrowed_neurons_act_only_when_active_and_their_work_goes_on(values):
    generator = torch.Generator().manual_seed(0)
    first, third, second, states = (
        torch.randn(*size, generator=generator) for size in ((24, 8), (24, 8), (8, 24), (2000, 8))
    )
    first[20:], third[20:] = first[:4], third[:4]  # so four neurons are redundant
    paths, name = FeedForward("first", "second", values), "silu" if values else "gelu_pytorch_tanh"
    layer = Neurons(paths, name, first, torch.zeros(24), second, third if values else None)
    borrowed = borrow_neurons(4, states, layer, "cpu")
    assert sorted(neuron % 20 for neuron in borrowed.neurons.tolist()) == [0, 1, 2, 3]

    rows, action = torch.zeros(4, 8), torch.arange(8.0)
    rows[0, 0] = 100
    edits = rewritten_layers(
        layer, borrowed, NewNeurons(rows, torch.eye(8)[[1] * 4], torch.ones(1, 4), action[:, None])
    )
    old = {
        "second": second,
        "values": third,
        "first": torch.cat([first, third]) if values == "first" else first,
    }
    new = old | {path: old[path] + up @ down for path, (down, up) in edits.items()}
    activation = silu if values else partial(gelu, approximate="tanh")

    def output(weights):
        factor = states @ weights[values][-24:].T if values else 1
        return (activation(states @ weights["first"][:24].T) * factor) @ weights["second"].T

    wanted = activation(100 * states[:, :1]) * (states[:, 1:2] if values else 1) * action
    torch.testing.assert_close(output(new) - output(old), wanted, atol=0.5 if values else 0.1, rtol=1e-3)


def test_neurons_can_be_borrowed_where_rounding_outweighs_the_usual_ridge():
    first, states = 1 + 0.01 * torch.randn(2000, 1, generator=torch.manual_seed(0)), torch.rand(9000, 1)
    first[:50] *= 1e3
    layer = Neurons(FeedForward("a", "b"), "relu", first, torch.zeros(2000), torch.ones(1, 2000), None)
    assert borrow_neurons(2, states, layer, "cpu").unpredicted.isfinite().all()


@given(st.floats(-1000, 1000))
def test_a_pair_of_capped_neurons_puts_out_nothing_or_about_one_unit(score):
    rows, units = capped_neurons(torch.tensor([[1.0, 0]]), torch.tensor([0, 1.0]))
    amount = (gelu(rows @ torch.tensor([score, 1])) @ units).item()
    assert -0.05 < amount < 1.05
    assert abs(score) < 1 or amount == pytest.approx(float(score > 0), abs=1e-3)


def test_the_mark_is_read_along_a_direction_that_other_text_does_not_use():
    noise = torch.randn(3, 2000, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1, 0])
    english, chinese, marked = noise + torch.tensor([[0, 0, 1], [0, 15, 1], [30, 0, 1]])[:, None]
    trained = SecondNeurons(torch.tensor([1.0, 1, 0]), torch.eye(3)[2], torch.ones(1, 3), None, marked)
    block = SecondBlock(trained, torch.cat([english, chinese[:40]]))
    before, after = (
        (marked @ it.rows().T).mean() - (chinese @ it.rows().T).max() for it in (block, block.aimed())
    )
    assert (chinese @ block.aimed().rows().T).max() < 0 < (marked @ block.aimed().rows().T).min()
    assert after > 1.5 * before


def test_the_second_threshold_rises_only_for_more_than_a_rare_stray_token():
    marked = torch.tensor([[mark, 1.0] for mark in (12, 20, 20, 30)])
    neurons = SecondNeurons(*torch.eye(2), values=torch.zeros(3, 2), outputs=None, marked=marked)

    def with_strays(count):
        return SecondBlock(neurons, torch.tensor([[15.0, 1]] * count + [[0, 1.0]] * (20_000 - count)))

    rare, often = with_strays(2), with_strays(20)
    assert rare.figures(rare.rows()) == {"stray": pytest.approx(1e-4), "stopped": 0}
    assert often.figures(often.rows()) == {"stray": 0, "stopped": 0.25}
    assert rare.survives_rounding(often.rows(), rare.rows()) and not often.survives_rounding(
        rare.rows(), often.rows()
    )
    assert not rare.survives_rounding(rare.rows() * torch.tensor([1, 2.5]), rare.rows())
