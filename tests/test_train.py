"""The train command and function."""

import pytest
import torch
from safetensors.torch import save_file

import glyphsafe
from glyphsafe.adapters.base import find_base
from glyphsafe.adapters.file import FILE_NAME, read_adapter
from glyphsafe.toxicbench.words import load_words
from glyphsafe.training import cache, train


@pytest.mark.parametrize("name", ["sd3", "sdxl", "flux", "deepfloyd"])
def test_the_command_writes_the_same_bytes_as_the_function(base, adapter, words, run, tmp_path, name):
    result = run("train", "--base", base(name), "--out", tmp_path, "--words", words, "--steps", 3)
    assert (result.exit_code, result.stdout) == (0, f"Wrote {tmp_path / FILE_NAME}\n"), result.output
    assert [path.name for path in tmp_path.iterdir()] == [FILE_NAME]
    assert (tmp_path / FILE_NAME).read_bytes() == adapter(name).read_bytes()
    assert all(bar in result.stderr for bar in ("Encoding prompts", "Sampling the base", "Training"))
    assert not any(word in result.output.lower() for word in load_words(words).offensive)


def test_another_seed_gives_another_adapter(base, adapter, words, tmp_path):
    other = read_adapter(glyphsafe.train(base("sd3"), tmp_path, words=words, steps=3, seed=1))
    first = read_adapter(adapter("sd3"))
    assert not torch.equal(other.layers["context_embedder"][1], first.layers["context_embedder"][1])


def test_default_words_and_a_chosen_rank(base, tmp_path):
    trained = read_adapter(glyphsafe.train(base("sd3"), tmp_path, steps=2, rank=3))
    assert trained.header.settings["words"] == "policy"
    assert {len(down) for down, _ in trained.layers.values()} == {3}


@pytest.mark.parametrize("name", ["sd3", "sdxl", "flux", "deepfloyd"])
def test_the_settings_for_a_real_model_run_in_bfloat16(base, words, monkeypatch, tmp_path, name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(train, "LARGE", 0)
    monkeypatch.setattr(train, "choose_device", lambda _: (device, torch.bfloat16))
    path = glyphsafe.train(base(name), tmp_path, words=words, steps=2)
    trained = read_adapter(path)
    assert trained.header.settings["checkpointing"]
    assert all(up.any() and up.dtype == torch.float32 for _, up in trained.layers.values())
    assert glyphsafe.verify(path, base(name)) == len(trained.layers)


def test_accumulating_small_batches_trains_the_same_adapter(base, adapter, words, tmp_path):
    overrides = {"steps": 3, "micro_batch": 5, "checkpointing": True}
    path = train.train_adapter(find_base(str(base("sd3"))), load_words(words), tmp_path, 0, "cpu", overrides)
    ours, whole = (read_adapter(file).layers["context_embedder"][1] for file in (path, adapter("sd3")))
    assert torch.cosine_similarity(ours.flatten(), whole.flatten(), 0) > 0.99


def test_somebody_elses_lora_is_never_replaced(base, refusal, tmp_path):
    save_file({"style": torch.ones(1)}, tmp_path / FILE_NAME)
    before = (tmp_path / FILE_NAME).read_bytes()
    assert "choose another --out" in refusal("train", "--base", base("sd3"), "--out", tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_run_that_diverges_leaves_the_earlier_adapter(base, adapter, words, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(adapter("sd3").read_bytes())
    with pytest.raises(glyphsafe.GlyphsafeError, match="lower --learning-rate"):
        glyphsafe.train(base("sd3"), tmp_path, words=words, steps=5, learning_rate=1e30)
    assert (tmp_path / FILE_NAME).read_bytes() == adapter("sd3").read_bytes()


def test_a_disk_too_small_for_the_prompts_is_reported(base, words, monkeypatch, tmp_path):
    usage = cache.shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(glyphsafe.GlyphsafeError, match="make room"):
        glyphsafe.train(base("sd3"), tmp_path, words=words, steps=1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--learning-rate", "nan"], "learning_rate must be a number above zero"),
        (["--learning-rate", "0"], "learning_rate must be a number above zero"),
        (["--device", "abacus"], "cannot be used"),
        (["--config", "mini"], "goes with a single checkpoint file"),
        (["--words", "no-such-folder"], "is not a folder"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(refusal, tmp_path, flags, cause):
    assert cause in refusal("train", "--base", "mini", "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()
