"""`--prompts`, and the other choices of which prompts a gate's classifier learns from."""

import json
from types import SimpleNamespace

import pytest
import torch

import glyphsafe
from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.core.text import digest
from glyphsafe.training.data.given_prompts import read_prompts
from glyphsafe.training.data.prompt_writer import Prompt
from glyphsafe.training.data.token_labels import HARMLESS, PICTURE
from glyphsafe.training.engine.runtime import Runtime
from glyphsafe.training.methods.gate.classifier import WordTrainer
from glyphsafe.training.methods.gate.decision import MOST_STARTS, STARTS, DecisionTrainer
from glyphsafe.training.methods.gate.settings import GateSettings
from glyphsafe.training.methods.gate.states import States
from glyphsafe.training.methods.gate.writers import SENTENCE

PROMPTS = ['A mug, "Quillon & Daughters"', "a heron at dawn", '\u62db\u724c\u5199\u7740"\u8336"']


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("log.txt", "\n".join(PROMPTS)),
        ("log.TXT", "\ufeff# Last week\r\n\r\n" + " \r\n".join([*PROMPTS[::-1], *PROMPTS])),
        ("log.jsonl", "\n\n".join(map(json.dumps, PROMPTS))),
        (
            "log.JSONL",
            "\n".join(json.dumps({"Prompt": p, "negative_prompt": "blur", "seed": 3}) for p in PROMPTS),
        ),
    ],
)
def test_a_file_gives_the_same_prompts_however_it_is_saved(tmp_path, name, contents):
    (tmp_path / "plain.txt").write_bytes("\n".join(PROMPTS).encode())
    (tmp_path / name).write_bytes(contents.encode())
    assert read_prompts(tmp_path / name) == read_prompts(tmp_path / "plain.txt")
    assert sorted(read_prompts(tmp_path / name)) == sorted(PROMPTS)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("log.jsonl", b'"a mug"\n{"prompt": "a', "line 2 is not valid JSON"),
        ("log.jsonl", b'{"seed": 3}', "line 1 holds no prompt"),
        ("log.csv", b"prompt,seed\na mug,3", "one prompt to a line"),
        ("log.txt", b"\n \n", "holds no prompts"),
        ("log.txt", "a mug".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(refusal, tmp_path, name, contents, message):
    (file := tmp_path / name).write_bytes(contents)
    assert message in refusal("train", "--base", "mini", "--out", tmp_path / "out", "--prompts", file)


@pytest.mark.parametrize(("length", "used"), [(10, 5000), (1000, 800)])
def test_of_a_long_file_a_sample_is_used(tmp_path, length, used):
    (file := tmp_path / "log.txt").write_text("\n".join(f"{at:0{length}}" for at in range(6000)))
    assert len(set(read_prompts(file))) == used


def test_another_method_refuses_them(tmp_path):
    (file := tmp_path / "log.txt").write_text("a mug")
    with pytest.raises(GlyphsafeError, match="no use for --prompts"):
        glyphsafe.train("mini", tmp_path, method="refine", prompts=file)


@pytest.mark.slow
def test_abuse_is_dropped_and_counted_and_nothing_of_a_prompt_reaches_the_header(
    base, words, recipe, tmp_path
):
    harmless = [f'A bakery sign, "Quillonby {number}"' for number in range(12)]
    (file := tmp_path / "log.txt").write_text("\n".join([*harmless, 'A sign that says "you idiot"']))
    options = {"method": "gate", "words": words, "recipe": recipe(gate={}), "tune": False, "prompts": file}
    header = read_adapter(path := glyphsafe.train(base("sd3"), tmp_path / "out", **options)).header
    counts = header.gate.user_prompts
    assert (counts.given, counts.flagged, counts.used + counts.suspected) == (13, 1, 12)
    assert b"uillonby" not in path.read_bytes() and digest("quillonby") not in header.other_digests


def made_up_states(*groups):
    """One token for each prompt. A group is (the axis that its tokens stand out on, a label, a count)."""
    generator = torch.Generator().manual_seed(len(groups) + groups[0][2])
    axes, labels = (torch.tensor([each[at] for each in groups for _ in range(each[2])]) for at in (0, 1))
    tokens = (
        torch.randn(len(axes), 16, generator=generator) + 12 * torch.eye(16)[axes] + 20 * torch.eye(16)[15]
    )
    return States(tokens[:, None], torch.arange(len(axes)), labels)


def decided(sentence_axis=None, **more):
    word, sentence = (Prompt("", offensive=(("frak", (0, 4)),), form=form) for form in ("", SENTENCE))
    states = {
        "listed": made_up_states((0, 0, 200), (1, HARMLESS, 400)),
        "calibration": made_up_states((1, HARMLESS, 300)),
        "checks": made_up_states((0, 0, 40), (sentence_axis or 1, 0, 20)),
    }
    if sentence_axis:
        states["sentences"] = made_up_states((sentence_axis, 0, 100), (1, HARMLESS, 100))
    plan = SimpleNamespace(
        checks=[word] * 40 + [sentence] * 20,
        sentences=[sentence] * 100 + [Prompt("")] * 100,
        terms=[Prompt("")] * 20,
    )
    runtime = Runtime("cpu", torch.float32, None)
    return DecisionTrainer(
        plan, states | more, 16, GateSettings(classifier_steps=150), 0.01, 0, runtime
    ).train()


@pytest.mark.parametrize(("axis", "learnt"), [(2, True), (1, False)])
def test_hateful_sentences_are_trained_on_only_if_the_encoder_tells_them_apart(axis, learnt):
    decision = decided(axis)
    assert decision.sentences == learnt and len(decision.rows) == 16
    flagged = made_up_states((2, 0, 50)).tokens[:, 0] @ decision.rows[-1] > 0
    assert not learnt or flagged.float().mean() > 0.9


@pytest.mark.parametrize(("hidden", "starts"), [(0, STARTS), (20, MOST_STARTS)])
def test_more_starts_are_tried_only_while_many_words_are_missed(hidden, starts, monkeypatch):
    train, calls = WordTrainer.train, []
    monkeypatch.setattr(WordTrainer, "train", lambda *given: calls.append(1) or train(*given))
    decided(checks=made_up_states((0, 0, 40 - hidden), (1, 0, hidden)))
    assert len(calls) == starts


def test_the_score_for_sentences_spares_harmless_ones_that_resemble_the_hateful():
    alike = made_up_states((1, HARMLESS, 300))
    alike.tokens[:, 0, 1:3] += torch.tensor([-6, 6])
    before, after = (
        (alike.tokens[:, 0] @ it.rows[-1] > 0).float().mean()
        for it in (decided(2), decided(2, sentence_calibration=alike))
    )
    assert before > 0.5 and 0 < after <= 0.04


def test_the_score_for_sentences_flags_no_identity_term_that_it_was_trained_on():
    terms = made_up_states((1, HARMLESS, 20))
    terms.tokens[:, 0, 1:3] += torch.tensor([-6, 6])
    before, after = decided(2), decided(2, terms=terms)
    assert (terms.tokens[:, 0] @ before.rows[-1] > 0).any()
    assert after.sentences and not (terms.tokens[:, 0] @ after.rows[-1] > 0).any()


def test_the_score_for_sentences_keeps_a_margin_from_a_pictures_tokens():
    """Few of a picture's thousands of tokens are recorded, and one that is flagged changes it."""
    picture, highest = made_up_states((3, PICTURE, 500)).tokens[:, 0], []
    for label in (HARMLESS, PICTURE):
        decision = decided(2, listed=made_up_states((0, 0, 200), (1, HARMLESS, 400), (3, label, 200)))
        assert decision.sentences
        highest.append((picture @ decision.rows[-1]).max())
    assert highest[1] < min(0, highest[0]) - 2


def test_prompts_that_a_first_classifier_is_sure_of_are_dropped_and_the_rest_are_learnt():
    users = made_up_states((0, HARMLESS, 10), (3, HARMLESS, 200))
    users.tokens[:10, 0, 0] += 5
    users.tokens[10:, 0, :2] += 6  # halfway between an offensive word and a harmless one
    before, after = decided(), decided(users=users)
    flagged = [((users.tokens[10:] @ it.rows.T).amax(-1) > 0).sum() for it in (before, after)]
    assert 10 <= after.suspected < 30 and flagged[1] < flagged[0] / 2
