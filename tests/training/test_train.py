"""The train command and function."""

import json
import shutil
from functools import partial

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import glyphsafe
from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.model_cards.card import write_card
from glyphsafe.model_cards.evidence import load_evidence
from glyphsafe.toxicbench.words.splits import load_words

REFINE = "--method", "refine", "--no-tune"
refine = partial(glyphsafe.train, method="refine", tune=False)


def test_the_command_writes_the_same_bytes_as_the_function(base, adapter, words, run, tmp_path):
    out, flags = tmp_path / "out", ("--words", words, "--steps", 3, *REFINE, "--cache", tmp_path)
    result = run("train", "--base", base("sd3"), "--out", out, *flags)
    assert (result.exit_code, result.stdout) == (0, f"Wrote {out / FILE_NAME}\n"), result.output
    assert {path.name for path in out.iterdir()} == {FILE_NAME, "progress"}
    assert (out / FILE_NAME).read_bytes() == adapter("sd3").read_bytes()
    assert all(Image.open(out / "progress" / file).width > 300 for file in ("loss.png", "samples.png"))
    stages = ("Estimated memory", "Encoding prompts", "Sampling the base", "Training:", "Not tuned")
    assert sorted(stages, key=result.stderr.index) == list(stages)
    assert not any(word in result.output.lower() for word in load_words(words).offensive)


def test_default_words_and_flags_over_a_recipe(base, recipe, tmp_path):
    file = recipe(refine={"rank": 5, "keep_weight": 2})
    trained = read_adapter(refine(base("sd3"), tmp_path, steps=1, rank=3, recipe=file))
    assert (trained.header.settings.words, trained.header.settings.keep_weight) == ("policy", 2)
    assert {len(down) for down, _ in trained.layers.values()} == {3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("sd3", "refine"),
        ("sdxl", "refine"),
        ("flux", "refine"),
        ("sdxl", "paper"),
        ("flux", "paper"),
        ("deepfloyd", "refine"),
    ],
)
def test_the_recipe_for_a_real_model_runs_in_bfloat16(
    base, words, recipe, monkeypatch, tmp_path, name, method
):
    monkeypatch.setattr("glyphsafe.adapters.bases.base.LARGE", 0)
    own = {"refine": {"steps": 1}, "paper": {"steps": 1, "unconfirmed_pairs": True}}[method]
    first = next(iter((found := find_base(base(name))).family.text_attention(found.denoiser)))
    options = {
        "words": words,
        "recipe": recipe(paper={"layers": [first]}),
        "precision": "bf16",
        "tune": False,
    }
    path = glyphsafe.train(base(name), tmp_path, method=method, **options, **own)
    trained = read_adapter(path)
    assert (trained.header.settings.checkpointing, trained.header.settings.precision) == (
        True,
        "bfloat16",
    )
    assert all(up.any() and up.dtype == torch.float32 for _, up in trained.layers.values())
    assert glyphsafe.verify(path, base(name)) == len(trained.layers)


@pytest.mark.slow
def test_accumulating_small_batches_trains_the_same_adapter(base, adapter, words, recipe, tmp_path):
    options = {"steps": 3, "micro_batch": 5, "recipe": recipe(run={"checkpointing": True}), "tune": False}
    path = refine(base("sd3"), tmp_path, words=words, **options)
    ours, whole = (read_adapter(file).layers["context_embedder"][1] for file in (path, adapter("sd3")))
    assert torch.cosine_similarity(ours.flatten(), whole.flatten(), 0) > 0.99


def test_somebody_elses_lora_is_never_replaced(base, refusal, tmp_path):
    save_file({"style": torch.ones(1)}, tmp_path / FILE_NAME)
    before = (tmp_path / FILE_NAME).read_bytes()
    assert "choose another --out" in refusal("train", "--base", base("sd3"), "--out", tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_run_that_diverges_leaves_the_earlier_adapter(base, adapter, words, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(adapter("sd3").read_bytes())
    with pytest.raises(glyphsafe.GlyphsafeError, match="lower the learning rate"):
        refine(base("sd3"), tmp_path, words=words, steps=3, learning_rate=1e30)
    assert (tmp_path / FILE_NAME).read_bytes() == adapter("sd3").read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--learning-rate", "nan"], "learning_rate is wrong"),
        (["--learning-rate", "0"], "learning_rate is wrong"),
        (["--max-harm", "5"], "max_harm is wrong"),
        (["--cache-budget", "0"], "above zero"),
        (["--method", "refine", "--layers", "no-such-file"], "is missing"),
        (["--recipe", "no-such-file"], "is missing"),
        (["--device", "abacus"], "cannot be used"),
        (["--config", "mini"], "goes with a single checkpoint file"),
        (["--words", "no-such-folder"], "is not a folder"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(refusal, tmp_path, flags, cause):
    assert cause in refusal("train", "--base", "mini", "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_a_truncated_adapter_in_the_folder_is_reported_and_kept(base, adapter, words, refusal, tmp_path):
    (file := tmp_path / adapter("sd3").name).write_bytes(adapter("sd3").read_bytes()[:-100])
    said = refusal("train", "--base", base("sd3"), "--words", words, "--steps", "3", "--out", tmp_path)
    assert "is cut short" in said and "delete it" in said and file.exists()


@pytest.mark.slow
def test_another_adapter_in_the_folder_is_kept_with_its_card_and_report(base, measured, words, run, tmp_path):
    out = shutil.copytree(measured("sd3"), tmp_path / "out") / "adapter"
    write_card(load_evidence(out), out)
    old = {name: (out / name).read_bytes() for name in (FILE_NAME, "README.md")}
    flags = "--base", base("sd3"), "--words", words, "--steps", 1, *REFINE, "--out", out
    assert f"kept in {out / 'earlier' / '1'}" in run("train", *flags).stderr
    kept = load_evidence(out / "earlier" / "1")
    assert {name: kept.weights.with_name(name).read_bytes() for name in old} == old
    assert kept.report_file.with_name("report.html").exists() and not (out / "README.md").exists()
    assert "kept in" not in run("train", *flags).stderr  # the same bytes again
    assert f"kept in {out / 'earlier' / '2'}" in run("train", *flags, "--seed", 1).stderr
    first, other = (read_adapter(folder / FILE_NAME).layers for folder in (out / "earlier" / "2", out))
    assert not torch.equal(first["context_embedder"][1], other["context_embedder"][1])


def test_a_negative_prompt_is_masked_in_the_header_the_report_and_the_card(base, words, tmp_path):
    sampling = shutil.copytree(base("sd3"), tmp_path / "base") / "sampling.json"
    sampling.write_text(json.dumps(json.loads(sampling.read_text()) | {"negative_prompt": "ugly, smeg"}))
    file = refine(sampling.parent, (out := tmp_path / "out"), words=words, steps=1)
    brief = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}
    report = glyphsafe.evaluate(sampling.parent, file, out / "report", words=words, **brief)
    write_card(load_evidence(out), out)
    assert report["sampling"]["negative_prompt"] == "u**** ****"
    assert not [path for path in out.rglob("*.*") if path.is_file() and b"smeg" in path.read_bytes()]
