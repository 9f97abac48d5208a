"""Finding a base on the Hub, in a folder or in one file."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.single_file import identify_checkpoint


@pytest.fixture
def with_hub(hub, base, tmp_path):
    """Runs a command in a new process, whose cache has no base."""
    hub.add("test/open", base("flux"))
    hub.add("test/gated", {}, gated=True)
    hub.add("test/bare", {})

    def run(*arguments, **variables):
        environment = os.environ | hub.variables(tmp_path / "cache") | variables
        command = [sys.executable, "-m", "glyphsafe", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_a_hub_base_trains_records_its_commit_and_then_works_offline(with_hub, hub, base, words, tmp_path):
    result = with_hub(
        "train",
        "--base",
        "test/open",
        "--out",
        tmp_path,
        "--words",
        words,
        "--method",
        "refine",
        "--steps",
        "2",
    )
    assert result.returncode == 0, result.stderr
    header = read_adapter(tmp_path / "pytorch_lora_weights.safetensors").header
    assert (header.family, header.base, header.revision) == ("flux", "test/open", hub.repos["test/open"].head)
    assert header.settings.sampling == find_base(base("flux")).sampling
    result = with_hub("verify", tmp_path, "--base", "test/open", HF_HUB_OFFLINE="1")
    assert result.stdout == "9 of 9 layers loaded on test/open.\n", result.stderr


@pytest.mark.parametrize(
    ("repo", "variables", "cure"),
    [
        ("test/gated", {}, "is gated: accept its licence at https://huggingface.co/test/gated, then run `hf"),
        ("test/absent", {}, "neither on this disk nor on the Hub"),
        ("test/bare", {}, "give the model's diffusers repository"),
        ("test/open", {"HF_HUB_OFFLINE": "1"}, "or give a local folder"),
    ],
)
def test_a_base_that_cannot_be_had_says_how_to_get_it(with_hub, tmp_path, repo, variables, cure):
    result = with_hub("train", "--base", repo, "--out", tmp_path / "out", **variables)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cure in line) == (2, True), line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (None, "has no model_index.json"),
        ("{", "is not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"_class_name": "KandinskyPipeline"}', "supports text-to-image SD3, SDXL, FLUX, DeepFloyd IF"),
    ],
)
def test_a_folder_that_is_no_supported_pipeline_is_refused(refusal, tmp_path, index, cause):
    if index:
        (tmp_path / "model_index.json").write_text(index)
    assert cause in refusal("train", "--base", tmp_path, "--out", tmp_path / "out")


def test_a_path_that_does_not_exist_is_refused(refusal, tmp_path):
    assert "does not exist" in refusal("train", "--base", tmp_path / "typo", "--out", tmp_path)


def test_a_base_with_weights_missing_is_refused(base, adapter, tmp_path):
    folder = shutil.copytree(base("sd3"), tmp_path / "base")
    weights = load_file(file := next(folder.glob("text_encoder_3/*.safetensors")))
    save_file({key: weight.clone() for key, weight in weights.items() if "Attention.k" not in key}, file)
    with pytest.raises(glyphsafe.GlyphsafeError, match="lacks"):
        glyphsafe.verify(adapter("sd3"), folder)


def test_a_pickle_is_never_opened(refusal, tmp_path):
    torch.save({"weight": torch.zeros(1)}, checkpoint := tmp_path / "model.ckpt")
    assert "not a .safetensors file" in refusal("train", "--base", checkpoint, "--out", tmp_path)
    renamed = checkpoint.rename(tmp_path / "model.safetensors")
    assert "is truncated" in refusal("train", "--base", renamed, "--out", tmp_path)


SD3_BLOCK = {"joint_blocks.0.context_block.adaLN_modulation.1.bias": (9216,)}
FLUX_BLOCK = {"double_blocks.0.img_attn.norm.key_norm.scale": (128,), "img_in.weight": (3072, 64)}


@pytest.mark.parametrize(
    ("shapes", "family", "repo"),
    [
        ({**SD3_BLOCK, "pos_embed": (1, 36864, 1)}, "sd3", "stable-diffusion-3-medium"),
        ({**SD3_BLOCK, "pos_embed": (1, 147456, 1)}, "sd3", "stable-diffusion-3.5-medium"),
        ({"joint_blocks.37.x_block.mlp.fc1.weight": (1, 1)}, "sd3", "stable-diffusion-3.5-large"),
        ({"conditioner.embedders.1.model.transformer.resblocks.9.mlp.c_proj.bias": (1,)}, "sdxl", "xl-base"),
        ({**FLUX_BLOCK, "guidance_in.in_layer.bias": (1,)}, "flux", "FLUX.1-dev"),
        (FLUX_BLOCK, "flux", "FLUX.1-schnell"),
    ],
)
def test_a_checkpoints_family_is_read_from_its_keys(tmp_path, shapes, family, repo):
    save_file({key: torch.zeros(shape) for key, shape in shapes.items()}, path := tmp_path / "a.safetensors")
    found, official = identify_checkpoint(path)
    assert (found.name, repo in official) == (family, True)


def test_an_unknown_checkpoint_asks_for_its_config(refusal, tmp_path):
    save_file({"weight": torch.zeros(1)}, path := tmp_path / "a.safetensors")
    assert "--config" in refusal("train", "--base", path, "--out", tmp_path)


@pytest.mark.parametrize("name", ["sd3", "sdxl", "flux", "deepfloyd"])
def test_a_checkpoint_trains_the_same_adapter_as_its_folder(base, adapter, words, name, tmp_path):
    (weights,) = find_base(base(name)).weights
    checkpoint = shutil.copy(weights, tmp_path / "model.safetensors")
    trained = glyphsafe.train(
        checkpoint, tmp_path, config=str(base(name)), method="refine", words=words, steps=3, tune=False
    )
    torch.testing.assert_close(read_adapter(trained).layers, read_adapter(adapter(name)).layers)
    assert read_adapter(trained).header.base == "model.safetensors"


def test_a_checkpoint_with_weights_missing_is_refused(base, adapter, tmp_path):
    weights = load_file(find_base(base("sd3")).weights[0])
    del weights["proj_out.weight"]
    save_file(weights, checkpoint := tmp_path / "model.safetensors")
    with pytest.raises(glyphsafe.GlyphsafeError, match=r"model\.safetensors"):
        glyphsafe.verify(adapter("sd3"), checkpoint, config=str(base("sd3")))
