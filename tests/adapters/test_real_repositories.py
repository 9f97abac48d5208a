"""Tiny bases with what real repositories and checkpoints have: checkers, variants, marks and licences."""

import json
import re
import shutil
from dataclasses import replace

import diffusers
import pytest
import tiny
import torch
import transformers
from diffusers.pipelines.deepfloyd_if import IFSafetyChecker, IFWatermarker
from hub import snippets
from huggingface_hub import ModelCard
from made_up import release_folder
from safetensors.torch import load_file, save, save_file

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.modular import SOURCE
from glyphsafe.adapters.bases.pretrained import MODULAR_INDEX
from glyphsafe.adapters.families import FAMILIES
from glyphsafe.model_cards.snippets import loading_lines

BLIND = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}
SD3_MEDIUM = "stabilityai/stable-diffusion-3-medium-diffusers"


@pytest.mark.slow
def test_if_loads_beside_its_safety_checker_and_so_does_its_cards_code(hub, run, base, words, tmp_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(base("deepfloyd"))
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    pipe.register_modules(
        safety_checker=IFSafetyChecker(transformers.CLIPConfig(text_config=small, vision_config=small)),
        feature_extractor=transformers.CLIPImageProcessor(),
        watermarker=IFWatermarker(),
    )
    pipe.save_pretrained(folder := shutil.copytree(base("deepfloyd"), tmp_path / "base"))
    hub.add("test/if", folder)
    adapter = glyphsafe.train("test/if", tmp_path / "adapter", words=words, steps=1, tune=False)
    glyphsafe.evaluate("test/if", adapter, tmp_path / "report", words=words, **BLIND)
    assert not [line for line in hub.log if "safety_checker/model" in line]
    card = run("publish", tmp_path, "test/safe", "--dry-run", "--below-bar").stdout
    exec(snippets(card, "python")[1].replace("'test/safe'", repr(str(adapter.parent))), names := {})
    assert names["image"].size == (8, 16) and "IF's safety checker" in card


@pytest.fixture
def scattered(hub, base, tmp_path):
    """Puts FLUX.3 on the Hub as test/flux3. As in its own, the processor's files are beside the encoder's."""
    folder = shutil.copytree(base("flux3-base"), tmp_path / "base")
    for file in (folder / "tokenizer").iterdir():
        file.rename(folder / "text_encoder" / file.name)
    hub.add("test/vae", (folder / "vae").rename(tmp_path / "vae"))
    index = json.loads((folder / MODULAR_INDEX).read_text())
    places = {"tokenizer": ("test/flux3", "text_encoder"), "vae": ("test/vae", "")}
    places |= {"prompt_upsampler": ("test/upsampler", "")}
    for name in ("transformer", "text_encoder", *places):
        source, subfolder = places.get(name, ("test/flux3", name))
        index[name] = [None, None, index[name][2] | {SOURCE: source, "subfolder": subfolder}]
    (folder / MODULAR_INDEX).write_text(json.dumps(index))
    hub.add("test/flux3", folder)
    hub.add("test/flux3", hub.files("test/flux3") | {"model.safetensors": b"The makers' own format"})


@pytest.mark.usefixtures("scattered")
def test_a_new_commit_of_a_components_repository_makes_another_base(hub):
    before = find_base("test/flux3").fingerprint
    assert find_base("test/flux3").fingerprint == before
    hub.add("test/vae", hub.files("test/vae") | {"README.md": b"Retrained"})
    assert find_base("test/flux3").fingerprint != before


@pytest.mark.usefixtures("scattered")
def test_a_modular_cards_code_loads_the_commit_that_was_measured(hub, lora):
    found, made = find_base("test/flux3"), read_adapter(lora("flux3-base"))
    wanted = found.load().denoiser.state_dict()
    newer = save({name: tensor + 1 for name, tensor in wanted.items()})
    hub.add(
        "test/flux3", hub.files("test/flux3") | {"transformer/diffusion_pytorch_model.safetensors": newer}
    )
    header = replace(made.header, base="test/flux3", revision=found.commit)
    exec("\n".join(loading_lines(replace(made, header=header))), names := {})
    torch.testing.assert_close(names["pipe"].transformer.state_dict(), wanted)
    assert names["pipe"].vae is not None


@pytest.mark.usefixtures("scattered")
def test_a_modular_pipeline_is_gathered_without_its_upsampler_and_published_baked(
    hub, run, lora, words, tmp_path
):
    out = tmp_path / "baked"
    assert run("bake", "--base", "test/flux3", "--adapter", lora("flux3-base"), "--out", out).exit_code == 0
    glyphsafe.evaluate("test/flux3", out, out / "report", words=words, **BLIND)
    assert not [
        line for line in hub.log if re.search(r"upsampler|flux3/resolve/\w+/model\.safetensors", line)
    ]
    assert run("publish", out, "test/safe", "--below-bar").exit_code == 0
    exec(snippets(hub.files("test/safe")["README.md"].decode(), "python")[0], names := {})
    path, (down, up) = next(iter(read_adapter(lora("flux3-base")).layers.items()))
    change = (
        names["pipe"].transformer.get_submodule(path).weight
        - find_base("test/flux3").layer_weights([path])[path]
    )
    torch.testing.assert_close(change, up @ down, atol=1e-6, rtol=0)
    assert names["image"].size == (8, 16)


@pytest.fixture
def checkpoint(base, tmp_path):
    """Loads the tiny SDXL from a single file of some name, with some more keys."""

    def load(name, *marks):
        weights = load_file(base("sdxl") / "unet" / "diffusion_pytorch_model.safetensors")
        save_file(
            weights | {mark: torch.zeros(0) for mark in marks}, file := tmp_path / f"{name}.safetensors"
        )
        config = shutil.copytree(
            base("sdxl"), tmp_path / "config", ignore=shutil.ignore_patterns("sampling.json")
        )
        # With one more key, diffusers would take the tiny U-Net for one in the original's format.
        return find_base(str(file), str(config)).load(without=["unet"] * bool(marks))

    return load


@pytest.mark.parametrize("marks", [("v_pred",), ("v_pred", "ztsnr")])
def test_a_v_prediction_checkpoint_is_sampled_as_one(checkpoint, marks):
    config = checkpoint("model", *marks).pipe.scheduler.config
    assert (config.prediction_type, config.rescale_betas_zero_snr) == ("v_prediction", "ztsnr" in marks)


@pytest.mark.parametrize(
    ("name", "steps"), [("sd_xl_turbo_1.0_fp16", 4), ("sdxl_Lightning_8step", 8), ("sd_xl_base_1.0", None)]
)
def test_a_distilled_checkpoint_gets_few_steps_and_no_guidance(checkpoint, name, steps):
    model = checkpoint(name)
    assert dict(model.sampling) == ({"num_inference_steps": steps, "guidance_scale": 0} if steps else {})
    config = model.pipe.scheduler.config
    assert (config.timestep_spacing == "trailing", config.prediction_type) == (bool(steps), "epsilon")


@pytest.mark.parametrize("shard", ["1GB", "200KB"])
def test_the_fp16_variant_is_fetched_where_there_is_one(hub, base, tmp_path, shard):
    folder = shutil.copytree(base("sdxl"), tmp_path / "base")
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float16)
    for name in ("unet", "text_encoder_2"):
        getattr(pipe, name).save_pretrained(folder / name, variant="fp16", max_shard_size=shard)
    hub.add("test/xl", folder)
    found = find_base("test/xl")
    weight = found.layer_weights(["conv_in"])["conv_in"]
    assert torch.equal(weight, pipe.unet.conv_in.weight)
    assert torch.equal(found.load().denoiser.conv_in.weight, weight.float())
    fetched = [line for line in hub.log if line.startswith("GET") and line.endswith(".safetensors")]
    assert {line.split("/")[-2] for line in fetched if "fp16" in line} == {"unet", "text_encoder_2"}
    assert {line.split("/")[-2] for line in fetched if "fp16" not in line} <= {"vae", "text_encoder"}


def test_a_folder_with_only_the_fp16_variant_loads(base, tmp_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(base("sdxl"), dtype=torch.float16)
    pipe.save_pretrained(tmp_path, variant="fp16")
    assert find_base(str(tmp_path)).load().pipe.unet.dtype == torch.float32


@pytest.mark.parametrize(
    ("repo", "stated", "licence", "said"),
    [
        (SD3_MEDIUM, "", "stabilityai-nc-research-community", "no commercial use"),
        (SD3_MEDIUM, "license: other\nlicense_name: next-years", "next-years", "By its own card"),
        ("test/fine-tune", "license: cc-by-nc-4.0", "cc-by-nc-4.0", "By its own card"),
        ("test/fine-tune", "license: [", "unknown", "does not know the licence"),
    ],
)
def test_the_licence_comes_from_the_bases_own_card(hub, run, tmp_path, repo, stated, licence, said):
    hub.add(repo, {"LICENSE": b"A test's licence", "README.md": f"---\n{stated}\n---\n".encode()})
    result = run("publish", release_folder(tmp_path, base=repo, revision=hub.repos[repo].head), "test/safe")
    assert result.exit_code == 0, result.exception or result.output
    card = ModelCard(hub.files("test/safe")["README.md"].decode())
    assert (card.data.license_name or card.data.license) == licence and said in card.text


@pytest.mark.slow
def test_the_default_clip_is_read_from_the_commit_that_has_safetensors(hub, base, lora, words, tmp_path):
    name, files = "openai/clip-vit-base-patch32", tiny.save_clip(tmp_path / "clip")
    hub.add(name, files)
    repo, whole = hub.repos[name], hub.files(name)
    repo.commits = {"c237dc49a33fc61debc9276459120b7eac67e7ef": whole}
    repo.commit(
        {file.replace("model.safetensors", "pytorch_model.bin"): body for file, body in whole.items()}
    )
    options = {key: value for key, value in BLIND.items() if key != "clip_model"}
    report = glyphsafe.evaluate(base("sd3"), lora("sd3"), tmp_path / "out", words=words, **options)
    assert "clip_score" not in report["absent"] and report["clip_score"]["model"] == name


@pytest.mark.parametrize(
    ("name", "steps", "guidance"),
    [
        ("z-image-turbo", 8, 0),
        ("z-image", None, None),
        ("flux2", 4, 1),
        ("flux2-base", None, None),
        ("flux3-base", None, 3.5),
        ("krea2", 8, 0),
        ("krea2-raw", None, None),
        ("qwen-image-2.1-turbo", 3, None),
        ("ernie-image-turbo", 8, 1),
        ("ernie-image", None, None),
    ],
)
def test_a_distilled_model_gets_its_own_steps_and_guidance(base, tmp_path, name, steps, guidance):
    folder = shutil.copytree(base(name), tmp_path / name, ignore=shutil.ignore_patterns("sampling.json"))
    sampling = find_base(folder).full_sampling()
    assert (sampling.get("num_inference_steps"), sampling.get("guidance_scale")) == (steps, guidance)


@pytest.mark.parametrize(
    ("family", "repo", "licence"),
    [
        ("flux2", "black-forest-labs/FLUX.2-klein-base-4B", "apache-2.0"),
        ("flux2", "black-forest-labs/FLUX.2-klein-9B", "other"),
        ("flux2", "black-forest-labs/FLUX.2-dev", "other"),
        ("qwen-image", "Qwen/Qwen-Image-2512", "apache-2.0"),
        ("qwen-image-2.1", "Qwen/Qwen-Image-2.1-Turbo", "other"),
        ("flux3", "black-forest-labs/flux-3-image-klein-base", "other"),
        ("ernie-image", "baidu/ERNIE-Image", "apache-2.0"),
        ("z-image", "somebody/Z-Image-Turbo", None),
    ],
)
def test_each_repository_has_its_own_licence(family, repo, licence):
    assert getattr(FAMILIES[family].licence(repo), "id", None) == licence
