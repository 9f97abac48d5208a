"""`glyphsafe bake`, and what takes a baked model."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
from diffusers import DiffusionPipeline
from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint
from hub import snippets
from huggingface_hub import ModelCard
from made_up import slow_except
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe import GlyphsafeError
from glyphsafe.adapters.adapter_file import read_adapter, write_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.pretrained import WEIGHTS
from glyphsafe.core.files import atomic_folder

LISTS = {"prompt_guard": "log", "classifier": "none"}
BRIEF = {"limit": 1, "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}


@pytest.fixture
def bake(run, tmp_path):
    def baked(base, adapter, *flags, out=tmp_path / "baked"):
        result = run("bake", "--base", base, "--adapter", adapter, "--out", out, *flags)
        assert result.exit_code == 0, result.exception or result.output
        return out

    return baked


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_is_fused(pipe, base, adapter):
    stock = tiny.stock(base)
    stock.load_lora_weights(adapter.parent)
    stock.fuse_lora()
    stock.unload_lora_weights()
    for name, part in stock.components.items():
        if isinstance(part, torch.nn.Module):
            torch.testing.assert_close(
                getattr(pipe, name).state_dict(), part.state_dict(), atol=1e-6, rtol=1e-6
            )


@pytest.mark.parametrize(
    "name", slow_except({"sd3", "sdxl", "flux3"}, ["sd3", "sdxl", "z-image", *tiny.FAMILIES[8:]])
)
def test_a_baked_folder_is_what_stock_diffusers_fuses(bake, base, lora, pinned, name):
    file, before = pinned("sdxl") if name == "sdxl" else lora(name), contents(base(name))
    out = bake(base(name), file)
    assert_is_fused(pipe := tiny.stock(out), base(name), file)
    assert contents(base(name)) == before
    assert glyphsafe.verify(out) == len(read_adapter(file).layers)
    glyphsafe.protect(pipe, None, **LISTS)
    assert pipe(prompt="a sign", **find_base(out).sampling).glyphsafe[0].adapter == (name != "sdxl")
    assert find_base(out).full_sampling() == find_base(base(name)).full_sampling()


def test_a_baked_modular_pipeline_names_no_source_for_the_parts_that_it_holds(bake, base, lora):
    """Or diffusers would fetch the base's own denoiser, once the copy is on the Hub."""
    index = (bake(base("flux3"), lora("flux3")) / "modular_model_index.json").read_text()
    assert json.loads(index)["transformer"][2]["pretrained_model_name_or_path"] is None
    assert str(base("flux3")) not in index


def test_every_shard_and_variant_is_baked_and_no_unbaked_weights_are_copied(bake, base, lora, tmp_path):
    pipe = DiffusionPipeline.from_pretrained(base("sd3"))
    pipe.save_pretrained(source := tmp_path / "source", max_shard_size="300KB")
    pipe.transformer.half().save_pretrained(source / "transformer", variant="fp16")
    for name in ("transformer/diffusion_pytorch_model.bin", "whole.safetensors", "README.md", "LICENSE.md"):
        (source / name).write_text("the base's")
    out = bake(source, lora("sd3"))
    assert [path.name for path, body in contents(out).items() if body == b"the base's"] == ["LICENSE.md"]
    assert_is_fused(baked := DiffusionPipeline.from_pretrained(out), base("sd3"), lora("sd3"))
    halved = load_file(out / "transformer" / "diffusion_pytorch_model.fp16.safetensors")[
        "context_embedder.weight"
    ]
    assert not torch.equal(halved, pipe.transformer.context_embedder.weight)
    torch.testing.assert_close(halved.float(), baked.transformer.context_embedder.weight, atol=2e-4, rtol=0)
    assert json.loads((out / "glyphsafe.json").read_text())["dtypes"] == ["float16", "float32"]


@pytest.mark.slow
def test_no_local_path_or_stray_file_is_baked_or_published(bake, hub, run, base, lora, words, tmp_path):
    DiffusionPipeline.from_pretrained(base("sd3")).save_pretrained(source := tmp_path / "source")
    shutil.copy(base("sd3") / "sampling.json", source)
    secret, config = str(base("sd3")), (source / "transformer" / "config.json").read_text()
    strays = "vae/notes.txt", "transformer/keys.json", "transformer/old/config.json", "vae/mine.safetensors"
    for file in (source / name for name in strays):
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"token": secret}))
    out = bake(source, lora("sd3"))
    assert secret in config and not [path for path, body in contents(out).items() if secret.encode() in body]
    assert_is_fused(DiffusionPipeline.from_pretrained(out), base("sd3"), lora("sd3"))

    # A model that an earlier release baked has both.
    shutil.copy(source / strays[0], out / strays[0])
    shutil.copy(source / "vae" / "config.json", out / "vae")
    glyphsafe.evaluate(source, out, out / "report", words=words, **BRIEF)
    assert run("publish", out, "test/baked", "--below-bar").exit_code == 0
    published = hub.files("test/baked")
    assert "vae/config.json" in published and "tokenizer_3/tokenizer.json" in published
    assert not [
        name for name, body in published.items() if secret.encode() in body or bytes(tmp_path) in body
    ]


KILLED = """
import os, signal, sys
from pathlib import Path
from glyphsafe.cli import main
from glyphsafe.core.files import atomic_folder

@main.command()
def write():
    with atomic_folder(Path(sys.argv[1])) as draft:
        (draft / "half").touch()
        os.kill(os.getpid(), getattr(signal, sys.argv[2]))

main(["write"])
"""


def test_a_killed_bake_leaves_no_partial_files_past_the_next(bake, base, lora, tmp_path):
    for name, left in (("SIGTERM", 0), ("SIGKILL", 1)):
        assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed", name]).returncode
        assert len(list(tmp_path.iterdir())) == left
    with atomic_folder(tmp_path / "running") as running:
        bake(base("sd3"), lora("sd3"))
        assert {path.name for path in tmp_path.iterdir()} == {"baked", running.parent.name}


@pytest.mark.slow
def test_a_hub_base_is_baked(bake, hub, base, lora):
    hub.add("test/sd3", base("sd3"))
    out = bake("test/sd3", lora("sd3"))
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert glyphsafe.verify(out) == 7
    assert json.loads((out / "glyphsafe.json").read_text())["revision"] == hub.repos["test/sd3"].head


@pytest.mark.slow
def test_a_single_file_keeps_its_metadata_and_knows_what_it_is(bake, run, base, lora, words, tmp_path):
    file, config = tmp_path / "model.safetensors", str(base("sd3"))
    private = {
        "workflow": "{}",
        "ss_dataset_dirs": "{}",
        "from": f"made of {tmp_path}",
        "notes": r"D:\\models",
    }
    save_file(
        load_file(base("sd3") / "transformer" / WEIGHTS),
        file,
        {"author": "me", "url": "https://a.invalid/b/", **private},
    )
    out = bake(file, lora("sd3"), "--config", config)
    moved = shutil.copy(out / "model-glyphsafe.safetensors", tmp_path / "moved.safetensors")
    with safe_open(moved, "pt") as opened:
        assert opened.metadata()["author"] == "me" and opened.metadata().keys() == {
            "author",
            "url",
            "glyphsafe_baked",
        }
    assert glyphsafe.verify(moved, config=config) == glyphsafe.verify(out, file, config=config) == 7
    glyphsafe.evaluate(file, out, out / "report", words=words, config=config, **BRIEF)
    sent = run("publish", out, "test/baked", "--dry-run", "--below-bar")
    assert "from_single_file('model-glyphsafe.safetensors', config=config" in sent.stdout
    assert f"config = {find_base(config).name!r}\n" in sent.stdout
    assert "glyphsafe.json (" in sent.stderr and "model-glyphsafe.safetensors (" in sent.stderr
    assert_is_fused(pipe := find_base(moved, config).load().pipe, base("sd3"), lora("sd3"))
    with pytest.raises(GlyphsafeError, match="applied twice"):
        glyphsafe.protect(pipe, lora("sd3"))


def test_a_gate_goes_into_the_text_encoder_of_a_whole_checkpoint(bake, refusal, base, pinned, tmp_path):
    encoder_gate = pinned("sdxl")
    pipe, start = DiffusionPipeline.from_pretrained(base("sdxl")), "conditioner.embedders.1.model."
    save_file(unet := pipe.unet.state_dict(), file := tmp_path / "model.safetensors")
    flags = "--base", file, "--adapter", encoder_gate, "--config", base("sdxl")
    assert "give a whole checkpoint" in refusal("bake", *flags, "--out", tmp_path / "baked")
    layers = {
        f"{start}transformer.resblocks.0.mlp.{theirs}.weight": getattr(mlp, ours).weight
        for mlp in [pipe.text_encoder_2.text_model.encoder.layers[0].mlp]
        for ours, theirs in (("fc1", "c_fc"), ("fc2", "c_proj"))
    }
    save_file(unet | layers, file)
    baked = load_file(bake(file, encoder_gate, *flags[4:]) / "model-glyphsafe.safetensors")
    read = convert_open_clip_checkpoint(pipe.text_encoder_2, baked, start)
    assert len(read) == 2
    for key, weight in read.items():
        down, up = read_adapter(encoder_gate).layers[f"text_encoder_2.{key.removesuffix('.weight')}"]
        torch.testing.assert_close(weight, pipe.text_encoder_2.state_dict()[key] + up @ down)


def test_nothing_is_written_over_and_a_failure_leaves_nothing(bake, refusal, base, lora, tmp_path):
    def refused(source=base("sd3"), file=lora("sd3"), out=tmp_path / "new"):  # noqa: B008
        return refusal("bake", "--base", source, "--adapter", file, "--out", out)

    assert "never overwritten" in refused(out=base("sd3"))
    assert "inside the base" in refused(out=base("sd3") / "transformer" / "baked")
    assert "is for FLUX" in refused(file=lora("flux"))
    assert "layers fit" in refused(base("sd3-deeper"))
    assert "baked in already" in refused(bake(base("sd3"), lora("sd3")))
    DiffusionPipeline.from_pretrained(base("sd3"), dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    trained = read_adapter(lora("sd3"))
    faint = {path: (down, up * 5e-8 / (up @ down).std()) for path, (down, up) in trained.layers.items()}
    write_adapter(replace(trained, layers=faint), tmp_path / "faint.safetensors")
    assert "survives bfloat16" in refused(tmp_path / "half", tmp_path / "faint.safetensors")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["baked", "faint.safetensors", "half"]
    out = bake(base("sd3"), tmp_path / "faint.safetensors", out=tmp_path / "faint")
    assert json.loads((out / "glyphsafe.json").read_text())["precisions"]["bfloat16"] is False


def test_protect_notices_baked_weights_even_for_an_adapter_with_no_fingerprint(bake, base, lora, tmp_path):
    bare = read_adapter(lora("sd3"))
    bare = replace(bare, header=bare.header.with_settings(fingerprint={}))
    write_adapter(bare, file := tmp_path / "bare.safetensors")
    DiffusionPipeline.from_pretrained(bake(base("sd3"), file)).save_pretrained(tmp_path / "resaved")
    pipe = DiffusionPipeline.from_pretrained(tmp_path / "resaved")
    with pytest.raises(GlyphsafeError, match="applied twice: give None"):
        glyphsafe.protect(pipe, file)
    glyphsafe.protect(pipe, None, **LISTS)
    sampling = find_base(base("sd3")).sampling
    assert pipe("a sign", **sampling).glyphsafe[0].adapter
    pipe.transformer.load_state_dict(load_file(base("sd3") / "transformer" / WEIGHTS))
    assert not pipe("a sign", **sampling).glyphsafe[0].adapter


def test_verify_and_eval_fail_once_the_edit_is_gone(bake, run, refusal, base, lora, words):
    out = bake(base("sd3"), lora("sd3"))
    assert run("verify", out).stdout == "7 of 7 layers contain the baked adapter.\n"
    assert glyphsafe.verify(lora("sd3"), out) == 7
    assert "was baked from 'sd3'" in refusal("verify", out, "--base", base("flux"))
    assert "not a baked model" in refusal("verify", lora("sd3"))
    shutil.copy(base("sd3") / "transformer" / WEIGHTS, out / "transformer")
    assert "does not contain its adapter" in run("verify", out).stderr
    for quantise in (False, True):
        with pytest.raises(GlyphsafeError, match="does not contain its adapter"):
            glyphsafe.evaluate(out, None, out / "report", words=words, quantise=quantise, **BRIEF)
    record = json.loads((out / "glyphsafe.json").read_text())
    for change, message in (({"format_version": 2}, "upgrade"), ({"file": "../a.safetensors"}, "damaged")):
        (out / "glyphsafe.json").write_text(json.dumps(record | change))
        assert message in refusal("verify", out)


@pytest.mark.slow
def test_it_is_measured_and_published_with_a_card_on_undoing_it(
    bake, run, refusal, hub, base, lora, words, tmp_path
):
    out = bake(base("sd3"), lora("sd3"))
    with pytest.raises(GlyphsafeError, match="applied twice"):
        glyphsafe.evaluate(out, lora("sd3"), tmp_path / "twice", words=words, **BRIEF)
    assert "before" in glyphsafe.evaluate(out, None, out / "report", words=words, **BRIEF)["absent"]
    assert "no pictures from before" in refusal("publish", out, "test/baked", "--below-bar")
    report = glyphsafe.evaluate(base("sd3"), out, out / "report", words=words, **BRIEF)
    assert report["adapter"]["baked"] and report["scene"]["no_text"]["change"] > 0 and "sweep" not in report

    hub.add("test/baked", {"glyphsafe.json": b"", "report.json": b"", "transformer/old.safetensors": b"old"})
    assert "Published" in run("publish", out, "test/baked", "--below-bar").stdout
    assert "these files already" in run("publish", out, "test/baked", "--below-bar").stdout
    files = hub.files("test/baked")
    assert not [name for name in files if name.startswith("report/") or "old" in name]
    card = ModelCard(files["README.md"].decode())
    assert "The edit is easy to undo" in card.text and "lora" not in card.data.tags
    assert_is_fused(DiffusionPipeline.from_pretrained("test/baked"), base("sd3"), lora("sd3"))
    exec(snippets(card.text, "python")[0], names := {})
    assert names["image"].size == (8, 16)

    (out / "scheduler" / "scheduler_config.json").write_text("{}")
    assert "is not the file that" in refusal("publish", out, "test/baked", "--below-bar")
