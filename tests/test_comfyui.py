"""Adapters and checkpoints, against a real ComfyUI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

import glyphsafe
from glyphsafe.adapters.base import find_base
from glyphsafe.adapters.file import read_adapter

NAMES = ["sd3", "sd3.5", "sdxl", "flux"]  # ComfyUI has no DeepFloyd IF


@pytest.fixture(scope="module")
def comfyui(base, adapter, tmp_path_factory):
    """The folder that in_comfyui.py filled, and ComfyUI's log."""
    if not (home := os.environ.get("COMFYUI_PATH")):
        pytest.skip("COMFYUI_PATH does not name a ComfyUI checkout")
    root = tmp_path_factory.mktemp("comfyui")
    for name in NAMES:
        (folder := root / name).mkdir()
        shutil.copy(adapter(name), folder / "adapter.safetensors")
        pipe = DiffusionPipeline.from_pretrained(base(name))
        denoiser = read_adapter(adapter(name)).family.denoiser_of(pipe)
        save_file(denoiser.state_dict(), folder / "base.safetensors")
        pipe.load_lora_weights(adapter(name))
        pipe.fuse_lora()
        pipe.unload_lora_weights()
        save_file(denoiser.state_dict(), folder / "fused.safetensors")
    command = [sys.executable, Path(__file__).with_name("in_comfyui.py"), *(root / name for name in NAMES)]
    result = subprocess.run(command, cwd=home, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return root, result.stderr


def test_the_stock_node_leaves_no_key_out(comfyui):
    assert "not loaded" not in comfyui[1].lower()


@pytest.mark.parametrize("name", NAMES)
def test_the_stock_node_makes_the_same_weight_change_as_diffusers(comfyui, name):
    base, fused, patched = (
        load_file(comfyui[0] / name / "comfyui" / f"{part}.safetensors")
        for part in ("base", "fused", "patched")
    )
    assert max((fused[key] - base[key]).abs().max() for key in base) > 1e-4
    torch.testing.assert_close(patched, fused, atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", ["sd3", "sd3.5", "sdxl"])  # diffusers converts FLUX only at full width
def test_a_checkpoint_in_comfyuis_layout_is_a_base(comfyui, base, adapter, name):
    # The fused weights differ from those of --config, so this also shows which of the two were used.
    checkpoint = comfyui[0] / name / "comfyui" / "fused.safetensors"
    loaded = find_base(str(checkpoint), str(base(name))).load().denoiser.state_dict()
    torch.testing.assert_close(loaded, load_file(comfyui[0] / name / "fused.safetensors"))
    assert glyphsafe.verify(adapter(name), checkpoint, config=str(base(name))) > 0
