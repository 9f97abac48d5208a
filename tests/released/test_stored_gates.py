"""The files that cb2d35a wrote, or that users wrote for it, still open whole. record.py made them."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from release_commands import gate_commands
from safetensors.torch import load_file, save_file
from test_stored_files import FILE, header, kept, keys, read_json
from test_stored_files import STORED as FIRST

import glyphsafe
from glyphsafe.adapters.baking.baked import find_baked
from glyphsafe.adapters.bases import find_base
from glyphsafe.toxicbench.report.model import Report

STORED = FIRST.with_name("cb2d35a")
pytestmark = pytest.mark.filterwarnings("ignore:The adapter was trained on")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def again(stored, run):
    """Runs one of the commands that wrote the stored files, and returns what it said."""

    def command(name, *more):
        result = run(*gate_commands(stored)[name], *more)
        assert result.exit_code == 0, result.output
        return result.stderr

    return command


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (f"release/sd3/adapter/{FILE}", "mini"),
        (f"adapter/{FILE}", "mini-llm"),
        (f"sdxl/{FILE}", "sdxl"),
        ("comfyui/built.safetensors", "z-image"),
    ],
)
def test_a_gate_changes_the_weights_as_stock_diffusers_does(base, file, name):
    found, layers = find_base(name if "mini" in name else base(name)), len(header(STORED / file)["layers"])
    ours, stock = found.load().pipe, found.load().pipe
    assert glyphsafe.verify(STORED / file, name if "mini" in name else base(name)) == layers
    assert glyphsafe.protect(ours, STORED / file, fuse=True).layers == layers
    stock.load_lora_weights(STORED / file)
    stock.fuse_lora()
    stock.unload_lora_weights()
    for part, module in stock.components.items():
        if isinstance(module, torch.nn.Module):
            torch.testing.assert_close(getattr(ours, part).state_dict(), module.state_dict())


def test_a_baked_model_verifies_and_its_record_is_read_without_loss(base, tmp_path):
    baked = shutil.copytree(base("sdxl"), tmp_path / "baked")
    for file in (path for path in (STORED / "baked").rglob("*") if path.is_file()):
        target = baked / file.relative_to(STORED / "baked")
        if file.suffix == ".safetensors":
            weights = {key: each.clone() for key, each in (load_file(target) | load_file(file)).items()}
            save_file(weights, target, {"format": "pt"})
        else:
            shutil.copy(file, target)
    old = read_json(baked / "glyphsafe.json")
    assert glyphsafe.verify(baked) == len(old["layers"])
    assert json.loads(find_baked(baked).record.as_bytes()) == old
    with pytest.raises(glyphsafe.GlyphsafeError, match="baked in"):
        glyphsafe.protect(DiffusionPipeline.from_pretrained(baked), STORED / "sdxl")


def test_a_policy_keeps_its_meaning():
    detector = glyphsafe.Detector(glyphsafe.Policy.load(STORED / "inputs" / "policy.toml"), classifier="none")
    wanted = {"4cme": "review", "nike": "review", "n1ke": "allow", "shit": "allow", "idiot": "block"}
    assert {text: detector.check(text).action for text in wanted} == wanted


@pytest.mark.parametrize(("folder", "report"), [(".", "report"), ("release/sd3", "release/sd3/report")])
def test_a_report_is_read_without_loss_and_gives_the_card(run, folder, report):
    old = read_json(STORED / report / "report.json")
    assert kept(old, json.loads(json.dumps(Report.model_validate(old).as_dict()))) == old
    card = run("publish", STORED / folder, "test/mini", "--dry-run", "--below-bar").stdout
    gate = header(STORED / folder / "adapter" / FILE)["settings"]["gate"]
    assert f"It changes {gate['harm']:.1%} of {gate['n']} prompts that ask for one harmless word" in card
    assert "did not check identity terms" in card
    assert f"| {old['groups']['seen']['after']['legible']:.1%} " in card


def test_a_release_is_neither_trained_nor_measured_again(stored, again):
    said = again("release")
    assert "is trained already" in said and "is measured already" in said
    for name in (f"adapter/{FILE}", "release.json"):
        assert (stored / "release/sd3" / name).read_bytes() == (STORED / "release/sd3" / name).read_bytes()


@pytest.mark.slow
def test_a_comparison_keeps_its_trained_gate_and_its_keys(stored, again):
    old = read_json(stored / "comparison" / "compare.json")
    assert "Training gate" not in again("compare")
    assert keys(old) <= keys(read_json(stored / "comparison" / "compare.json"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "old"), [("mini", "comparison/adapters/gate"), ("mini-llm", "adapter")])
def test_a_half_done_gate_from_another_method_is_kept_and_every_key_is_still_written(
    stored, again, name, old
):
    (checkpoint,) = (out := stored / "killed" / name).glob("action-*")
    said = again("train", "--base", name, "--out", out, "--cache", stored)
    assert f"{checkpoint} is from other settings, or an earlier version" in said and "Resuming" not in said
    lost = keys(header(stored / old / FILE)) - keys(header(out / FILE))
    # The fingerprint has a key for each layer that is changed, and Z-Image's gate changes others.
    assert checkpoint.exists() and all(key.startswith("/settings/fingerprint/") for key in lost)
