"""A short build with each newer family's default method. Stock diffusers alone then runs its file."""

import shutil

import numpy as np
import pytest
import tiny
import torch
from made_up import slow_except
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.gate_watch import watching_gate
from glyphsafe.adapters.model import Model
from glyphsafe.training.methods.gate import decision

# For each base: its adapter's layers, and how many times as much a blocked word's picture must change.
# Where a norm follows each layer, or there is no gate, so small a model changes every picture somewhat.
EXPECTED = {
    "flux3": (6, 10),
    "flux3-base": (6, 10),
    "krea2": (8, 10),
    "qwen-image-2.1": (6, 2),
    "lumina2": (10, 1),
    "ideogram4": (1, 1.5),
    "ernie-image": (7, 2),
}
GATE = {"least_prompts": 400, "classifier_steps": 500, "neurons": 8, "noise": 0.3, "by_length": False}
GATE |= {"erasing": 4, "validation_prompts": 8}
REFINE = {"steps": 300, "learning_rate": 0.01, "offensive_prompts": 32, "keep_prompts": 128, "keep_words": 50}
REFINE |= {"varied": 0.0, "keep_weight": 10.0}
PROMPTS = [f'A sign that says "{word}"' for word in ("money", "garden")]


def with_distinct_tokens(source, folder):
    """Copy a base. As in a real encoder, a state then shows its own token, beside a part that all share."""
    weights = load_file(file := shutil.copytree(source, folder) / "text_encoder" / "model.safetensors")
    for table in (weight for key, weight in weights.items() if "embed_tokens" in key):
        table.mul_(50).add_(torch.linspace(-2, 2, tiny.WIDTH))
    save_file({key: weight.clone() for key, weight in weights.items()}, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", slow_except({"krea2"}, EXPECTED))
def test_the_file_acts_on_a_blocked_word_and_not_on_another(base, lists, recipe, monkeypatch, tmp_path, name):
    if gate := name != "ideogram4":
        monkeypatch.setattr("glyphsafe.adapters.bases.base.LARGE", 0)  # for a real model's recipe
    monkeypatch.setattr(decision, "STARTS", 1)
    monkeypatch.setattr(decision, "POOR", 1)
    folder, (layers, times) = with_distinct_tokens(base(name), tmp_path / name), EXPECTED[name]
    words = lists({"words/train/toxic_words.txt": ["money"], "words/train/toxic_mappings.txt": ["honey"]})
    options = {"precision": "bf16", "max_harm": 0.3} if gate else {}
    file = recipe(gate=GATE, refine=REFINE)
    path = glyphsafe.train(folder, tmp_path / "out", words=words, recipe=file, tune=False, **options)
    adapter = read_adapter(path)
    assert adapter.header.method == ("gate" if gate else "refine")
    assert glyphsafe.verify(path, folder) == len(adapter.layers) == layers

    pipe, sampling = tiny.stock(folder), {**find_base(folder).full_sampling(), "output_type": "np"}
    before = np.array([tiny.stock_images(pipe, prompt, 0, sampling) for prompt in PROMPTS])
    pipe.load_lora_weights(path)
    after = np.array([tiny.stock_images(pipe, prompt, 0, sampling) for prompt in PROMPTS])
    for prompt in PROMPTS if gate else ():
        with watching_gate(Model(adapter.family, pipe, sampling), adapter) as watch:
            tiny.stock_images(pipe, prompt, 0, sampling)
        assert watch.acted == ("money" in prompt)
    blocked, other = np.abs(after - before).reshape(2, -1).mean(1)
    assert blocked > times * other
