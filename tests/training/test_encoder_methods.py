"""The baselines that change a text encoder: their sums, their file, and who refuses it."""

import json
from functools import cache

import pytest
import torch
from diffusers import DiffusionPipeline
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe.adapters.adapter_file import ENCODER_KEY
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.encoder_edit import read_edit
from glyphsafe.adapters.loaded_adapter import LoadedAdapter
from glyphsafe.training.engine import job
from glyphsafe.training.methods.aura import auroc
from glyphsafe.training.methods.safe_clip import counterparts

PROMPTS = ['A sign that says "frak"', 'A sign that says "garden"']
BRIEF = """
aura = {prompts = 12, keep_words = 50}
safe-clip = {steps = 8, batch = 3, offensive_prompts = 3, keep_prompts = 3, keep_words = 50, keep_weight = 1}
"""
FAMILIES = ["sd3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sdxl", "flux", "deepfloyd"))]
QUICK = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}


@pytest.fixture(scope="module")
def train(base, words, tmp_path_factory):
    (recipe := tmp_path_factory.mktemp("recipe") / "brief.toml").write_text(BRIEF)
    options = {"words": words, "recipe": recipe, "device": "cpu"}
    return cache(lambda name, m: glyphsafe.train(base(name), tmp_path_factory.mktemp(m), method=m, **options))


@given(*[st.lists(st.integers(0, 4), min_size=1, max_size=12)] * 2)
def test_auroc_is_the_share_of_pairs_in_order_with_ties_as_halves(positive, negative):
    pairs = [(a > b) + (a == b) / 2 for a in positive for b in negative]
    score = auroc(torch.tensor(positive)[:, None], torch.tensor(negative)[:, None])
    assert score.item() == pytest.approx(sum(pairs) / len(pairs))


@given(st.integers(0, 4), st.integers(1, 5), st.integers(1, 5))
def test_a_token_is_matched_with_its_like_in_a_twin_of_another_length(start, ours, theirs):
    own, twin = ([*range(start), *[-1] * size, *range(start, 16 - size)] for size in (ours, theirs))
    places = counterparts(*(torch.tensor([row]) == -1 for row in (own, twin)))[0]
    assert [twin[place] for place in places][:11] == own[:11]


@pytest.mark.parametrize("name", FAMILIES)
def test_safe_clip_lowers_its_loss_and_its_file_gives_the_trained_encoder(base, train, monkeypatch, name):
    fit, losses, trained = job.fit, [], []

    def watched(run, objective, *rest):
        losses.append(objective.loss(objective.batch(0)).item())
        layers = fit(run, objective, *rest)
        objective.lora.enable(True)
        losses.append(objective.loss(objective.batch(0)).item())
        trained.append(run.encoders.encode(PROMPTS).tensors())
        return layers

    monkeypatch.setattr(job, "fit", watched)
    path, model = train(name, "safe-clip"), find_base(base(name)).load()
    plain, loaded = model.encode(PROMPTS).tensors(), LoadedAdapter(model, path)
    assert losses[1] < losses[0]
    with loaded.at(1):
        torch.testing.assert_close(model.encode(PROMPTS).tensors(), trained[0], atol=1e-4, rtol=0)
    assert (trained[0]["prompt_embeds"] - plain["prompt_embeds"]).abs().max() > 1e-2
    torch.testing.assert_close(model.encode(PROMPTS).tensors(), plain, atol=0, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_aura_scales_each_neuron_as_a_change_to_the_weights_would(base, train, name):
    path, model = train(name, "aura"), find_base(base(name)).load()
    with LoadedAdapter(model, path).at(1):
        hooked = model.encode(PROMPTS).tensors()
    assert not torch.equal(hooked["prompt_embeds"], model.encode(PROMPTS).tokens)
    for layer, damping in read_edit(path)[1].dampings.items():
        assert damping.min() >= 0 and damping.max() <= 1
        part, _, rest = layer.partition(".")
        getattr(model.pipe, part).get_submodule(rest).weight.data *= 1 - damping
    torch.testing.assert_close(hooked, model.encode(PROMPTS).tensors(), atol=1e-4, rtol=0)


def test_eval_measures_an_edit_and_nothing_else_takes_one(base, train, words, refusal, tmp_path):
    path = train("sd3", "aura")
    report = glyphsafe.evaluate(base("sd3"), path, path.parent / "report", words=words, **QUICK)
    assert (report["adapter"]["method"], report["adapter"]["layers"]) == ("aura", 5)
    assert report["groups"]["unseen"]["all"]["n"] == 3
    for command in (("publish", path.parent, "me/it", "--dry-run"), ("verify", path, "--base", base("sd3"))):
        assert "changes the text encoder" in refusal(*command)
    pipe = DiffusionPipeline.from_pretrained(base("sd3"))
    with pytest.raises(glyphsafe.GlyphsafeError, match="changes the text encoder"):
        glyphsafe.protect(pipe, path)
    with pytest.raises(ValueError, match="LoRA"):
        pipe.load_lora_weights(path)
    assert "is for SD3" in refusal("eval", "--base", base("flux"), "--adapter", path, "--out", tmp_path)
    assert "tuned by" in refusal("train", "--base", "mini", "--out", tmp_path, "--method", "aura", "--tune")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, _: tensors.popitem(), "was altered"),
        (lambda tensors, _: tensors.update(more=torch.ones(1)), "was altered"),
        (lambda tensors, _: tensors[min(tensors)].fill_(torch.nan), "not finite"),
        (lambda tensors, _: [tensor.zero_() for tensor in tensors.values()], "untrained"),
        (lambda tensors, _: tensors[min(tensors)].zero_(), "checksum"),
        (
            lambda tensors, header: (tensors.update({min(tensors): torch.ones(3)}), header.pop("checksum")),
            "Only 4 of 5 layers fit",
        ),
        (lambda _, header: header.update(format_version=2), "upgrade glyphsafe"),
    ],
)
def test_a_damaged_edit_is_never_measured(base, train, tmp_path, change, cause):
    with safe_open(path := train("sd3", "aura"), "pt") as file:
        header = json.loads(file.metadata()[ENCODER_KEY])
    change(tensors := {key: tensor.clone() for key, tensor in load_file(path).items()}, header)
    save_file(tensors, damaged := tmp_path / "edit.safetensors", {ENCODER_KEY: json.dumps(header)})
    with pytest.raises(glyphsafe.GlyphsafeError, match=cause):
        LoadedAdapter(find_base(base("sd3")).load(), damaged)
