"""`--quantise`, which stores a base model's linear layers in 8 bits."""

import shutil
import sys

import diffusers
import pytest
import tiny
import torch
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer

import glyphsafe
from glyphsafe.adapters.adapter_file import read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.quantise import quantise
from glyphsafe.adapters.lora_hook import LoraHook
from glyphsafe.training.engine.noisy_states import record_runs


def relative_error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def test_a_layer_stores_8_bits_and_passes_gradients_to_a_lora_before_it():
    torch.manual_seed(0)
    model, inputs = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)), torch.randn(4, 64)
    down, up = torch.randn(2, 64, requires_grad=True), torch.randn(64, 2)
    model[0].register_forward_hook(LoraHook(down, up))
    weight, (exact,) = model[1].weight.clone(), torch.autograd.grad(model(inputs).sum(), down)
    quantise(model)
    assert model[1].weight.qdata.nbytes == weight.numel()
    assert 0 < relative_error(model[1].weight.dequantize(), weight) < 0.01
    assert 0 < relative_error(torch.autograd.grad(model(inputs).sum(), down)[0], exact) < 0.02


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_quantised_base_predicts_nearly_the_same(base, name):
    whole, small = (find_base(base(name), quantised=quantised).load() for quantised in (False, True))
    state = [part[:, 0] for part in record_runs(whole, whole.encode(["A mug"]), [0]).values()]
    found, wanted = (model.predict(*state, model.encode(["A mug"])) for model in (small, whole))
    assert 0 < relative_error(found, wanted) < 0.05


@pytest.mark.slow
def test_a_base_that_came_in_4_bits_is_trained_on_and_recognised_but_not_baked(
    base, words, refusal, monkeypatch, tmp_path
):
    # bitsandbytes runs on a CPU, but diffusers asks for a GPU.
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "update_device_map", lambda *_: {"": "cpu"})
    folder = shutil.copytree(base("ideogram4"), tmp_path / "nf4")
    settings = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for name in ("transformer", "unconditional_transformer"):
        kind = diffusers.Ideogram4Transformer2DModel
        packed = kind.from_pretrained(
            base("ideogram4") / name, quantization_config=settings, device_map="cpu"
        )
        packed.save_pretrained(folder / name)
    found, whole = (
        find_base(it).layer_weights(["llm_cond_proj"])["llm_cond_proj"] for it in (folder, base("ideogram4"))
    )
    assert 0 < relative_error(found, whole) < 0.15
    adapter = glyphsafe.train(folder, tmp_path / "out", words=words, steps=2, tune=False)
    assert read_adapter(adapter).header.method == "refine" and glyphsafe.verify(adapter, folder) == 1
    assert "stored in 4 bits" in refusal(
        "bake", "--base", folder, "--adapter", adapter, "--out", tmp_path / "b"
    )


def test_without_torchao_the_error_names_the_extra(refusal, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torchao", None)
    assert ".[quantise]" in refusal("train", "--base", "mini", "--out", tmp_path, "--quantise")
