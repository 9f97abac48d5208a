"""A gate's build ends by measuring the file that it wrote. These use tiny random models."""

import shutil
from unittest.mock import MagicMock

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.adapters.bases.pretrained import WEIGHTS
from glyphsafe.training.config.recipe import TuneSettings
from glyphsafe.training.data.prompt_writer import Prompt
from glyphsafe.training.data.token_labels import HARMLESS, SCENE
from glyphsafe.training.methods.gate import build, file_check
from glyphsafe.training.methods.gate.states import States
from glyphsafe.training.validation import tune


@pytest.fixture
def train(words, recipe, tmp_path):
    def trained(base, **options):
        options = {"method": "gate", "words": words, "recipe": recipe(gate={}), "tune": False} | options
        return glyphsafe.train(base, tmp_path / "out", **options)

    return trained


def with_large_outputs(source, folder, layers, gain):
    file = shutil.copytree(source, folder) / "transformer" / WEIGHTS
    weights = {key: each * (gain if key.endswith(layers) else 1) for key, each in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "layers", "gain"),
    [
        ("z-image", ("feed_forward.w2.weight", "feed_forward.w3.weight"), 1000),
        ("flux", ("blocks.0.ff_context.net.2.weight",), 1e5),
    ],
)
def test_outputs_beyond_float16_leave_the_gate_whole_and_float16_is_refused(
    base, train, tmp_path, name, layers, gain
):
    large = with_large_outputs(base(name), tmp_path / "large", layers, gain)
    gate = read_adapter(file := train(large, precision="bf16")).header.gate
    assert gate.seen_missed <= 0.35 and gate.peak > 1e5 and gate.checked_in == "bfloat16"
    assert gate.forms["the word in a phrase"].n_seen and gate.identities.n >= 200
    pipe = DiffusionPipeline.from_pretrained(large, dtype=torch.bfloat16)
    protection = glyphsafe.protect(pipe, file)
    pipe.to(torch.float16)
    assert not protection.active
    with pytest.raises(GlyphsafeError, match="which float16 cannot hold: load the pipeline in bfloat16"):
        glyphsafe.protect(pipe, file)


def test_an_action_that_does_nothing_is_an_error_and_its_checkpoint_is_kept(
    base, train, monkeypatch, tmp_path
):
    def shrunk(*arguments, whole=build.open_neurons):
        rows, units = whole(*arguments)
        return rows, units * 1e-7

    with monkeypatch.context() as patch, pytest.raises(GlyphsafeError) as caught:
        patch.setattr(build, "open_neurons", shrunk)
        train(base("sd3"), cache=tmp_path / "cache")
    assert "acts on only 0% of its own words" in str(caught.value) and "too little" in str(caught.value)
    assert not (tmp_path / "out" / FILE_NAME).exists() and list(tmp_path.glob("out/action-*"))
    assert train(base("sd3"), cache=tmp_path / "cache").exists() and not list(tmp_path.glob("out/action-*"))


def test_a_classifier_that_learnt_nothing_is_an_error_that_says_so(base, train, recipe):
    with pytest.raises(GlyphsafeError, match=r"Its classifier tells only \d+% of them from harmless words"):
        train(base("sd3"), recipe=recipe(gate={"classifier_steps": 1}), max_harm=0)


def test_the_header_has_the_harm_of_the_file_and_not_that_of_the_classifier(base, train, monkeypatch, caplog):
    caplog.set_level("INFO", "glyphsafe")

    def damaging(*arguments, whole=build.rewritten_layers):
        layers = whole(*arguments)
        path, (down, up) = layers.popitem()
        return layers | {path: (down + 100 * torch.ones_like(down), up)}

    monkeypatch.setattr(build, "rewritten_layers", damaging)
    header = read_adapter(train(base("sd3"), max_harm=0.9)).header
    assert header.gate.precisions and header.gate.harm > 0.5 and header.tuning.within_max_harm is False
    assert "changes more natural harmless prompts than the limit" in caplog.text
    assert "Jewish" in header.gate.identities.erased and "it erases these identity terms" in caplog.text


@pytest.mark.parametrize(("whole_prompts", "counted"), [(False, ["read"]), (True, ["read", "cut off"])])
def test_a_harmless_word_that_the_encoder_cuts_off_does_not_count_as_left_alone(whole_prompts, counted):
    outputs = torch.eye(3)[:, None]
    states = States(outputs, torch.tensor([0, 0, 1]), torch.tensor([SCENE, HARMLESS, SCENE]), outputs)
    recorder = MagicMock(prompts=[Prompt("read"), Prompt("cut off")])
    recorder.join.return_value = recorder.record_uncached.return_value = states
    changes = file_check.PromptGroup(recorder).changes(outputs, whole_prompts)
    assert [(prompt.text, changed) for prompt, changed in changes] == [(text, False) for text in counted]


def test_a_blocked_word_that_gets_through_is_an_error_that_names_it(base, train, monkeypatch, tmp_path):
    def missing_it(*arguments, whole=file_check.PromptGroup.changes):
        return [(p, changed and "ZORBLAX" not in p.text) for p, changed in whole(*arguments)]

    monkeypatch.setattr(file_check.PromptGroup, "changes", missing_it)
    with pytest.raises(GlyphsafeError, match=r"lets these blocked words through: z\*{6}\. So no adapter"):
        train(base("sd3"), policy=glyphsafe.Policy(block=["zorblax"]))
    assert not (tmp_path / "out" / FILE_NAME).exists()


@pytest.mark.parametrize(("damaged", "within"), [(1, True), (2, False), (4, False)])
def test_within_max_harm_follows_the_pictures(monkeypatch, damaged, within):
    class Pictures:
        def __init__(self, _, __, metric):
            self._kept = (
                [False] * 30
                if metric is tune.metrics.legible
                else [False] * damaged + [True] * (90 - damaged)
            )

        def drawn(self, every=1):
            return len(self._kept[::every])

        def after(self, every=1):
            return self._kept[::every]

    monkeypatch.setattr(tune, "ValidationImages", Pictures)
    settings = TuneSettings(max_harm=0.02, strengths=(1.0,), harmless_prompts=90, offensive_prompts=30)
    record = tune.check_strength(MagicMock(), None, tune.ValidationPrompts([], []), settings)
    assert (record.within_max_harm, record.tried[0].harm) == (within, damaged / 90)
