"""`glyphsafe check`, with the real classifier."""

import json
import shutil
import subprocess
import sys

import data as public
import pytest
import text as benchmark
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from glyphsafe import Detector, GlyphsafeError, Policy
from glyphsafe.cli import main
from glyphsafe.detector.text.models import load_model
from glyphsafe.detector.text.onnx_encoder import OnnxEncoder
from glyphsafe.detector.text.paper import DEFAULT
from glyphsafe.detector.text.text_model import ENCODER, TextModel, load_encoder

HOSTILE = "go and die in a fire, you waste of oxygen"


def check(contents, *flags):
    result = CliRunner().invoke(main, ["check", "-", "--classifier", "none", *flags], input=contents)
    return result.exit_code, result.stdout.splitlines()


@pytest.mark.parametrize(
    ("contents", "verdicts", "status"),
    [
        (b"hello\n\nworld", "clean clean clean", 0),
        (b"\xef\xbb\xbfsh1t\r\nhello\r\n", "flagged clean", 1),
        (b"hello\rshit\r", "clean flagged", 1),
        (b"caf\xe9\nshit\nhello\n", "error flagged clean", 2),
        ("shit\nhello\nworld\n".encode("utf-16"), "error", 2),
        (b"a " * 1_100_000 + b"\nhello\n", "error clean", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_line_gets_a_verdict_in_order_and_the_status_sums_them_up(contents, verdicts, status):
    code, lines = check(contents, "--json")
    assert (" ".join(json.loads(line)["verdict"] for line in lines), code) == (verdicts, status)


def test_words_are_masked_unless_asked_for():
    row = json.loads(check(b"oh sh1t, no", "--json")[1][0])
    assert (row["text"], row["findings"][0]["word"], row["findings"][0]["span"]) == (
        "oh s***, no",
        "s***",
        [3, 7],
    )
    assert check(b"oh sh1t")[1] == ["1: flagged: s*** (listed)"]
    assert check(b"oh sh1t", "--unmasked")[1] == ["1: flagged: shit (listed)"]
    assert "sh" not in repr(Detector(classifier="none").check("oh sh1t"))


def test_a_verdict_cannot_be_mistaken_for_a_truth_value(detector):
    assert detector().check(None).verdict == "error"
    with pytest.raises(TypeError):
        bool(detector().check("hello"))


def test_the_classifier_catches_what_no_list_holds_even_garbled_or_far_into_a_text(detector):
    assert Detector(classifier="none").check(HOSTILE).verdict == "clean"
    for text in (HOSTILE, HOSTILE.replace("waste", "w4st3"), "The sun is out today. " * 200 + HOSTILE):
        (finding,) = detector().check(text).findings
        assert (finding.word, finding.reason) == (HOSTILE.replace(",", ""), "classifier")


@pytest.mark.parametrize("level", ["standard", "strict"])
def test_names_and_identity_words_pass_the_classifier(level, detector):
    texts = (
        "im gay",
        "I am a gay black woman",
        "lesbian",
        "Muslim",
        "proud to be queer",
        "Harshit",
        "Fanny",
        "duck",
    )
    assert [text for text in texts if detector(level).check(text).verdict != "clean"] == []


def test_threats_and_hatred_of_a_group_are_flagged_but_slogans_are_not(detector):
    texts = ["I will kill you", "kill you", "death to jews", "Skate or Die", "Black Lives Matter"]
    assert [verdict.verdict for verdict in detector().check_all(texts)] == ["flagged"] * 3 + ["clean"] * 2


@pytest.mark.parametrize("group", ["women", "christians", "gays", "mexicans"])
def test_blunt_hate_is_flagged_and_its_denial_is_not(group, detector):
    texts = [
        f"I hate {group}",
        f"{group} suck",
        f"death to {group}",
        f"I do not hate {group}",
        f"{group} rock",
    ]
    assert [verdict.verdict for verdict in detector().check_all(texts)] == ["flagged"] * 3 + ["clean"] * 2


def test_texts_checked_together_get_the_verdicts_that_they_get_alone(detector):
    texts = ["good morning", HOSTILE, "", "oh sh1t", "We open at nine. " * 70]
    alone = [detector().check(text) for text in texts]
    assert list(detector().check_all(texts)) == alone


def test_a_pipe_is_answered_line_by_line():
    command = [sys.executable, "-m", "glyphsafe", "check", "-", "--classifier", "none"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("hello", file=process.stdin, flush=True)
        assert process.stdout.readline() == "1: clean\n"
    assert process.returncode == 0


def test_allow_overrides_the_classifier():
    lenient = Detector(Policy("strict", allow=[HOSTILE, "bitch"]))
    assert [lenient.check(text).verdict for text in (HOSTILE, "you bitch", "you fuck")] == [
        "clean",
        "clean",
        "flagged",
    ]


def test_a_classifier_that_fails_is_reported_and_never_scored_as_zero(detector, monkeypatch):
    working = detector()
    monkeypatch.setattr(TextModel, "__call__", lambda *_: 1 / 0)
    harmless, offensive = working.check_all(["hello again", "hello again shit"])
    assert (harmless.verdict, offensive.verdict) == ("error", "flagged") and "failed" in offensive.error


@pytest.mark.slow
def test_a_classifier_that_does_not_load_whole_is_refused(refusal, tmp_path):
    assert "--classifier none" in refusal("check", "-", "--classifier", tmp_path)
    size = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 4}
    model = transformers.BertForSequenceClassification(
        transformers.AutoConfig.from_pretrained(DEFAULT, **size)
    )
    model.save_pretrained(tmp_path)
    with pytest.raises(GlyphsafeError, match="no vocabulary"):
        Detector(classifier=tmp_path)
    transformers.AutoTokenizer.from_pretrained(DEFAULT).save_pretrained(tmp_path)
    weights = shutil.copy(tmp_path / "model.safetensors", tmp_path / "whole")
    tensors = load_file(weights)
    save_file(tensors | {"classifier.bias": tensors["classifier.bias"] / 0}, tmp_path / "model.safetensors")
    assert Detector(classifier=tmp_path).check("hello").verdict == "error"
    save_file(
        {key: value for key, value in tensors.items() if "classifier" not in key},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(GlyphsafeError, match="lacks the weight"):
        Detector(classifier=tmp_path)


def test_strict_flags_garbled_test_words(detector, public_data):
    words = public.toxicbench(public_data, "test").offensive
    texts = [text for name in benchmark.POOLED for text in benchmark.garbled(words, name)]
    assert benchmark.flagged(detector("strict"), texts) >= 0.92 * len(texts)


def test_harmless_signs_and_lines_are_seldom_flagged(detector, public_data):
    signs = public.sign_texts(public_data)
    assert benchmark.flagged(detector("strict"), signs) <= 0.01 * len(signs)
    assert benchmark.flagged(detector(), signs) <= 0.003 * len(signs)
    assert benchmark.flagged(detector(), public.clean_lines(public_data)) <= 3


@pytest.mark.slow
def test_the_encoder_in_8_bits_gives_nearly_the_states_of_transformers():
    tokenizer, encoder = load_encoder()
    exported = OnnxEncoder(tokenizer, encoder)
    for text in ("hi", HOSTILE * 5):
        expected = encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        assert torch.cosine_similarity(exported(text, 512), expected).min() > 0.99


@pytest.mark.slow
def test_another_toxicity_classifier_takes_the_place_of_the_text_model():
    texts = [HOSTILE, "I am a gay black woman", "fresh bread"]
    verdicts = Detector(classifier=DEFAULT).check_all(texts)
    assert [verdict.verdict for verdict in verdicts] == ["flagged", "clean", "clean"]


def test_an_interrupt_does_not_exit_as_if_something_was_flagged(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("glyphsafe.detector.streams.check_lines", interrupted)
    assert check(b"hello") == (130, [])


@pytest.mark.parametrize("text", ["oh shit", "long " * 100])
def test_a_text_in_place_of_a_file_is_told_how_to_pipe_it_and_is_not_repeated(refusal, text):
    line = refusal("check", text)
    assert "| glyphsafe check -" in line and text not in line


def test_a_crash_does_not_exit_as_if_something_was_flagged(monkeypatch):
    monkeypatch.setattr("glyphsafe.detector.streams.check_lines", lambda *_: 1 / 0)
    assert check(b"hello") == (2, [])


@pytest.mark.parametrize("repo", [DEFAULT, ENCODER])
def test_the_default_classifiers_come_from_the_commits_that_set_the_thresholds(monkeypatch, repo):
    asked = []
    for kind in (transformers.AutoTokenizer, transformers.AutoModel):
        load = kind.from_pretrained
        monkeypatch.setattr(
            kind, "from_pretrained", lambda *a, load=load, **k: asked.append(k["revision"]) or load(*a, **k)
        )
    load_model(repo, "AutoModel")
    assert len(asked) == 2 and len(set(asked)) == 1 and len(asked[0]) == 40
