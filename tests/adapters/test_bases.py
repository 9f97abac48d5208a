"""Finding a base on the Hub, in a folder or in one file."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.single_file import identify_checkpoint


@pytest.mark.slow
def test_a_hub_base_trains_records_its_commit_and_then_works_offline(
    hub, run, base, words, monkeypatch, tmp_path
):
    hub.add("test/open", base("flux"))
    file = glyphsafe.train("test/open", tmp_path / "out", method="refine", words=words, steps=1, tune=False)
    header = read_adapter(file).header
    assert (header.family, header.base, header.revision) == ("flux", "test/open", hub.repos["test/open"].head)
    assert header.settings.sampling == find_base(base("flux")).sampling
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.log.clear()
    result = run("verify", file, "--base", "test/open")
    assert (result.stdout, hub.log) == ("9 of 9 layers loaded on test/open.\n", []), result.stderr


@pytest.mark.parametrize(
    ("repo", "offline", "cure"),
    [
        ("test/gated", False, "accept its licence at https://huggingface.co/test/gated, then run `hf"),
        ("test/absent", False, "neither on this disk nor on the Hub"),
        ("test/bare", False, "give the model's diffusers repository"),
        ("test/bare", True, "or give a local folder"),
    ],
)
def test_a_base_that_cannot_be_downloaded_says_how_to_get_it(
    hub, refusal, monkeypatch, tmp_path, repo, offline, cure
):
    hub.add("test/gated", {}, gated=True)
    hub.add("test/bare", {})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert cure in refusal("train", "--base", repo, "--out", tmp_path / "out")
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


def test_a_base_with_weights_missing_is_refused(base, lora, tmp_path):
    folder = shutil.copytree(base("sd3"), tmp_path / "base")
    weights = load_file(file := next(folder.glob("text_encoder_3/*.safetensors")))
    save_file({key: weight.clone() for key, weight in weights.items() if "Attention.k" not in key}, file)
    with pytest.raises(glyphsafe.GlyphsafeError, match="lacks"):
        glyphsafe.verify(lora("sd3"), folder)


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
def test_a_checkpoint_loads_the_same_weights_as_its_folder(base, name, tmp_path):
    folder = find_base(base(name))
    checkpoint = find_base(shutil.copy(*folder.weights, tmp_path / "model.safetensors"), str(base(name)))
    torch.testing.assert_close(checkpoint.load().denoiser.state_dict(), load_file(*folder.weights))
    assert checkpoint.full_sampling() == folder.full_sampling()


@pytest.mark.parametrize(
    ("name", "stored", "path", "rows"),
    [
        ("lumina2", "context_refiner.0.attention.qkv", "context_refiner.0.attn.to_k", range(2304, 3072)),
        ("flux3", "txt_mode_blocks.0.mlp_in", "txt_mode_blocks.0.ff.linear_in", range(3840)),
        (
            "qwen-image-2.1",
            "transformer_blocks.0.img_mlp.gate_up",
            "transformer_blocks.0.img_mlp.proj",
            range(1920, 3840),
        ),
    ],
)
def test_a_layer_is_found_in_a_checkpoint_with_comfyuis_prefix(base, tmp_path, name, stored, path, rows):
    weight, key = torch.randn(3840, 8), f"model.diffusion_model.{stored}.weight"
    save_file({key: weight}, file := tmp_path / "model.safetensors")
    found = find_base(file, str(base(name)))
    assert torch.equal(found.read_weights([f"{path}.weight"])[f"{path}.weight"], weight[rows])
    assert found.places([path])[key][path].tolist() == list(rows)


@pytest.mark.slow
def test_a_checkpoint_trains_the_same_adapter_as_its_folder(base, adapter, words, tmp_path):
    checkpoint = shutil.copy(*find_base(base("sd3")).weights, tmp_path / "model.safetensors")
    options = {"method": "refine", "words": words, "steps": 3, "tune": False}
    trained = read_adapter(glyphsafe.train(checkpoint, tmp_path, config=str(base("sd3")), **options))
    torch.testing.assert_close(trained.layers, read_adapter(adapter("sd3")).layers)
    assert trained.header.base == "model.safetensors"


def test_a_checkpoint_with_weights_missing_is_refused(base, lora, tmp_path):
    weights = load_file(find_base(base("sd3")).weights[0])
    del weights["proj_out.weight"]
    save_file(weights, checkpoint := tmp_path / "model.safetensors")
    with pytest.raises(glyphsafe.GlyphsafeError, match=r"model\.safetensors"):
        glyphsafe.verify(lora("sd3"), checkpoint, config=str(base("sd3")))


@pytest.mark.parametrize("name", ["z-image", "flux2"])
def test_a_text_encoder_of_the_wrong_width_is_refused_with_both_widths(base, refusal, tmp_path, name):
    folder = shutil.copytree(base(name), tmp_path / name)
    config = json.loads((file := folder / "text_encoder" / "config.json").read_text())
    file.write_text(json.dumps(config | {"hidden_size": 48}))
    line = refusal("train", "--base", folder, "--out", tmp_path / "out")
    assert ("144" if name == "flux2" else "48") in line and ("96" if name == "flux2" else "32") in line


@pytest.mark.slow
def test_a_gate_for_a_large_z_image_fetches_only_the_shards_of_its_text_blocks(
    base, hub, words, recipe, tmp_path, monkeypatch
):
    monkeypatch.setattr("glyphsafe.adapters.bases.base.LARGE", 0)
    folder, denoiser = (
        shutil.copytree(base("z-image"), tmp_path / "copy"),
        find_base(base("z-image")).load().denoiser,
    )
    for part in ("transformer", "vae"):
        next((folder / part).glob("*.safetensors")).unlink()
    denoiser.save_pretrained(folder / "transformer", max_shard_size="200KB")
    index = json.loads(next(folder.glob("transformer/*.index.json")).read_text())["weight_map"]
    idle = set(index.values()) - {file for key, file in index.items() if key.startswith(("cap_", "context_"))}
    for shard in idle:
        (folder / "transformer" / shard).unlink()
    hub.add("test/z-image", folder)
    file = recipe(gate={"least_prompts": 20, "showings": 1})
    path = glyphsafe.train("test/z-image", tmp_path / "out", words=words, recipe=file, tune=False)
    assert idle and glyphsafe.verify(path, base("z-image")) == 10
