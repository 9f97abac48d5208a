"""A family and a method are each added as one file, by the steps of docs/architecture.md."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hub import snippets
from safetensors.torch import load_file

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
FILE = "pytorch_lora_weights.safetensors"
BRIEF = """
gate = {steps = 2, least_prompts = 40, showings = 4, classifier_steps = 5, keep_words = 300, runs = 2}
tune = {max_harm = 0.99}  # a random encoder tells no words apart, and a gate must act on its own
refine = {steps = 2, offensive_batch = 3, keep_batch = 3, keep_words = 50, jitter = 0}
paper = {steps = 2, batch = 3, confirm = false, layers = ["transformer_blocks.0.attn"]}
esd = {steps = 2, batch = 3}
aura = {prompts = 6, keep_words = 50}
safe-clip = {steps = 2, batch = 3, keep_words = 50}
plain = {steps = 2, prompts = 6}
"""
PROGRAM = """
import json, sys
from click.testing import CliRunner
from diffusers import DiffusionPipeline
import glyphsafe
from glyphsafe.cli import main
from glyphsafe.training.methods import METHODS

def run(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout

base, words = sys.argv[1:]
train = "train", "--base", base, "--words", words, "--recipe", "brief.toml", "--no-tune", "--method"
for method in METHODS:
    run(*train, method, "--out", method)
for method in ("refine", "safe-clip"):
    run(*train, method, "--out", f"{method}-unpadded", "--micro-batch", "1")
brief = {"limit": 1, "strengths": (), "kid_model": "none", "clip_model": "none", "ocr": lambda _: []}
print(json.dumps({
    "report": glyphsafe.evaluate(base, "plain", "plain/report", words=words, **brief),
    "card": run("publish", "plain", "test/added", "--dry-run", "--below-bar"),
    "verified": {name: glyphsafe.verify(name, base) for name in METHODS if name not in ("aura", "safe-clip")},
    "protected": glyphsafe.protect(DiffusionPipeline.from_pretrained(base), "plain").active,
    "help": {command: run(command, "--help") for command in ("train", "compare", "release")},
}))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a copy of the package, to which the two files have been added."""
    package = tmp_path_factory.mktemp("added") / "glyphsafe"
    for marker in ROOT.glob("*/__init__.py"):
        shutil.copytree(marker.parent, package / marker.parent.name)
    shutil.copy(ROOT / "__init__.py", package)
    shutil.copy(ROOT / "tests" / "support" / "added_family.py", package / "adapters" / "families")
    (package / "adapters" / "families" / "chroma.py").unlink()  # which has the same pipeline
    (method,) = snippets((ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"), "python")
    (package / "training" / "methods" / "plain.py").write_text(method)
    (package.parent / "brief.toml").write_text(BRIEF)
    return package.parent


@pytest.fixture(scope="module")
def results(home, base, words):
    command, environment = (
        [sys.executable, "-c", PROGRAM, base("chroma"), words],
        os.environ | {"PYTHONPATH": str(home)},
    )
    result = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


def test_the_family_is_trained_by_every_method_measured_protected_and_given_a_card(results):
    assert results["verified"] == {"gate": 4, "refine": 5, "paper": 4, "esd": 4, "plain": 5}
    assert results["report"]["family"] == "added" and results["protected"]
    assert "The added family's own limit" in results["card"]


def test_the_method_reaches_the_commands_the_recipes_and_the_card(results):
    assert ["plain" in text for text in results["help"].values()] == [True, True, True]
    assert results["report"]["adapter"]["method"] == "plain" and "| plain, rank 8," in results["card"]


@pytest.mark.parametrize("method", ["refine", "safe-clip"])
def test_padding_prompts_to_one_length_does_not_change_what_is_learnt(home, results, method):
    padded, unpadded = (
        torch.cat(
            [
                tensor.flatten()
                for key, tensor in load_file(home / name / FILE).items()
                if key.endswith(("up", "B.weight"))
            ]
        )
        for name in (method, f"{method}-unpadded")
    )
    assert torch.dist(padded, unpadded) < 0.02 * padded.norm()
