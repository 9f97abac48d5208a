"""`train --method gate` as a whole: its plumbing on tiny bases, and a user's lists on the miniature."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline
from made_up import slow_except

import glyphsafe
from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter, write_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.gate_limits import strength_caveat
from glyphsafe.core.text import digest
from glyphsafe.training.engine.loop import TrainingLoop
from glyphsafe.training.methods.gate import pipeline_host
from glyphsafe.training.methods.gate.hooks import inputs_of
from glyphsafe.training.methods.gate.pipeline_host import PipelineDenoiser

pytestmark = pytest.mark.filterwarnings("ignore:The adapter was trained on")
OTHER_FAMILIES = ["sd3.5", "flux", "z-image", "qwen-image", "flux2-dev", "chroma"]
INPUTS = Path(__file__).parents[1] / "released" / "cb2d35a" / "inputs"


@pytest.fixture
def train(base, words, recipe, tmp_path):
    def trained(name, out="out", gate=None, **options):
        file, cache = recipe(gate=gate or {}, run={"save_every": 1}), tmp_path / f"{out}-cache"
        options = {"method": "gate", "words": words, "recipe": file, "tune": False, "cache": cache, **options}
        return glyphsafe.train(base(name), tmp_path / out, **options)

    return trained


@pytest.mark.parametrize(
    "name", ["sd3", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_FAMILIES)]
)
def test_the_recipe_for_a_real_model_runs_in_bfloat16_and_every_layer_loads(base, train, monkeypatch, name):
    monkeypatch.setattr("glyphsafe.adapters.bases.base.LARGE", 0)
    trained = read_adapter(path := train(name, precision="bf16", gate={"least_prompts": 30, "erasing": 8}))
    assert trained.header.settings.checkpointing and trained.header.settings.gate.action == "learnt"
    assert all(up.any() for _, up in trained.layers.values())
    assert glyphsafe.verify(path, base(name)) == len(trained.layers) == (10 if name == "z-image" else 4)


def test_the_closed_form_needs_no_backward_pass(train, monkeypatch):
    monkeypatch.setattr(TrainingLoop, "backward", None)
    trained = read_adapter(train("flux", gate={"learn": False}))
    assert trained.header.settings.gate.action == "closed form"
    assert tuple(trained.layers) == tuple(trained.family.feed_forward.paths)


@pytest.mark.parametrize("native", [False, True])
def test_states_are_recorded_on_a_cpu_with_bfloat16_and_without(train, monkeypatch, native):
    monkeypatch.setattr(pipeline_host, "cpu_has_bf16", lambda: native)
    assert all(up.any() for _, up in read_adapter(train("sd3", gate={"learn": False})).layers.values())


def test_a_killed_run_and_a_warm_cache_give_the_same_bytes(train, monkeypatch, capsys, caplog, tmp_path):
    caplog.set_level("INFO", "glyphsafe")
    whole = train("sd3", "whole").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("glyphsafe.training.methods.gate.pipeline_host.plot_losses", interrupt)
        train("sd3")
    assert train("sd3").read_bytes() == whole and "Resuming after step 1." in caplog.text
    assert "Reading" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "out").iterdir()} == {FILE_NAME, "progress"}
    assert train("sd3").read_bytes() == whole and "Reading" not in capsys.readouterr().err


def interrupt(*_, **__):
    raise KeyboardInterrupt


def test_more_harm_allowed_lowers_the_threshold(train):
    strict, loose = (read_adapter(train("sd3", max_harm=harm)).header.gate for harm in (0.8, 1))
    assert strict.max_harm == 0.8 and strict.harm < loose.harm and loose.threshold < strict.threshold


@pytest.mark.parametrize(("name", "part"), [("mini", "classifier"), ("mini-llm", "second threshold")])
def test_fusing_is_refused_at_a_precision_that_the_gate_did_not_survive(pinned, name, part):
    trained, pipe = read_adapter(path := pinned(name)), find_base(name).load().pipe.to(torch.bfloat16)
    weight = pipe.transformer.get_submodule(trained.family.feed_forward.first).weight
    before, gate = weight.clone(), trained.header.gate.model_dump()
    glyphsafe.protect(pipe, path, fuse=True).remove()
    for each in gate["precisions"].values():
        each |= {"holds": False} if name == "mini" else {"second_error": 1e-4}
    write_adapter(replace(trained, header=trained.header.with_settings(gate=gate)), path)
    with pytest.raises(glyphsafe.GlyphsafeError, match=f"changes the gate's {part}"):
        glyphsafe.protect(pipe, path, fuse=True)
    assert torch.equal(weight, before)


@pytest.mark.parametrize("name", slow_except({"z-image"}, ["z-image", "lumina2"]))
def test_behind_output_norms_the_action_is_trained_through_the_denoiser_where_that_fits(base, train, name):
    trained = read_adapter(path := train(name))
    assert any(layer.startswith("layers.0.att") for layer in trained.layers)
    assert trained.header.gate.left is None and glyphsafe.verify(path, base(name)) == len(trained.layers)


@pytest.mark.parametrize("name", slow_except({"z-image"}, ["z-image", "lumina2"]))
def test_its_attention_reads_nothing_from_tokens_that_the_gate_leaves_alone(base, train, monkeypatch, name):
    monkeypatch.setattr(pipeline_host, "trains_through_denoiser", lambda run: False)
    trained, model = read_adapter(path := train(name, max_harm=0.9)), find_base(base(name)).load()
    keys, text = trained.family.text_blocks.attention[0], model.encode(["A mug", "A tall mug, in red ink"])
    arguments = torch.zeros(2, 16, 2, 2), torch.zeros(2), text

    def read():
        return (inputs_of(PipelineDenoiser(model), [keys], arguments)[0] @ trained.layers[keys][0][0]).abs()

    before = read()
    model.pipe.load_lora_weights(path)
    assert read().median() < before.mean() / 100


@pytest.mark.slow
def test_blocked_and_allowed_words_are_checked_in_pictures(run, tmp_path):
    (tmp_path / "block.txt").write_text("Garden\nzorblaxianhypermegastructures")
    (tmp_path / "allow.txt").write_text("school")
    lists = "--block", tmp_path / "block.txt", "--allow", tmp_path / "allow.txt"
    flags = "--words", INPUTS / "words", "--recipe", INPUTS / "recipe.toml", *lists
    said = run("train", "--base", "mini", "--steps", 100, "--out", tmp_path, *flags).stderr
    assert "confirm 2 of the 3 words" in said and "too long: z*****" in said
    settings = read_adapter(tmp_path / FILE_NAME).header.settings
    assert (settings.lists.failed, settings.lists.unchecked) == ((), 1)
    assert [point.strength for point in settings.tuning.tried] == [1, 0.8, 1.2]
    assert "zorblax" not in said.lower()


@pytest.mark.slow
def test_a_word_that_fails_is_named(words, recipe, run, tmp_path):
    (tmp_path / "block.txt").write_text("money")
    file = recipe(refine={"steps": 1, "learning_rate": 1e-6}, tune={"strengths": [1.0]})
    flags = "--words", words, "--recipe", file, "--block", tmp_path / "block.txt"
    result = run("train", "--base", "mini", "--method", "refine", "--out", tmp_path, *flags)
    assert "these blocked words got through: m****." in result.stderr
    assert read_adapter(tmp_path / FILE_NAME).header.settings.lists.failed == (digest("money"),)


def test_protect_warns_if_its_policy_allows_a_word_that_the_adapter_stops(pinned, miniature):
    pipe = DiffusionPipeline.from_pretrained(miniature)
    with pytest.warns(
        UserWarning, match=r"The policy allows m\*\*\*\*, which the adapter was trained against"
    ):
        glyphsafe.protect(pipe, pinned("mini"), policy=glyphsafe.Policy(allow=["money", "house"]))


def test_a_gate_that_is_right_only_at_strength_1_says_so(pinned, miniature, tmp_path):
    trained = read_adapter(pinned("mini"))

    def header(steady):
        return trained.header.with_settings(tuning={"steady": steady})

    assert strength_caveat(header(True), 0.9) is None and "unchecked" in strength_caveat(header(True), 0.5)
    assert strength_caveat(header(None), 1) is None and "on images" in strength_caveat(header(None), 0.9)
    write_adapter(replace(trained, header=header(False)), tmp_path / FILE_NAME)
    with pytest.warns(UserWarning, match="only at strength 1"):
        glyphsafe.protect(DiffusionPipeline.from_pretrained(miniature), tmp_path)
