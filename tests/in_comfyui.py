"""Runs in ComfyUI's folder, in its own process: `python in_comfyui.py FOLDER...`.

Each folder holds `base`, `fused` and `adapter` safetensors files, the first two with diffusers' keys.
This adds `comfyui/`, with `base`, `fused` and `patched` (after the stock LoRA node) in ComfyUI's own layout.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FOLDERS = [Path(name) for name in sys.argv[1:]]
sys.path.insert(0, str(Path.cwd()))
sys.argv[1:] = ["--cpu"]
import comfy.options  # noqa: E402

comfy.options.enable_args_parsing()
import folder_paths  # noqa: E402
import nodes  # noqa: E402

# ComfyUI recognises SDXL only at full size, so it is told the shape of tiny.sdxl().
SDXL = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 32,
    "channel_mult": [1, 1],
    "num_res_blocks": [1, 1],
    "use_spatial_transformer": True,
    "use_linear_in_transformer": True,
    "transformer_depth": [0, 1],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [0, 0, 1, 1],
    "context_dim": 64,
    "num_classes": "sequential",
    "adm_in_channels": 80,
    "legacy": False,
}


def load(path):
    weights = load_file(path)
    if "conv_in.weight" not in weights:
        return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.float32})
    config, cpu = comfy.supported_models.SDXL(SDXL), torch.device("cpu")
    config.unet_config["num_head_channels"] = 16
    config.set_inference_dtype(torch.float32, None)
    model, names = config.get_model({}), comfy.utils.unet_to_diffusers(SDXL)
    model.diffusion_model.load_state_dict({names[key]: weight for key, weight in weights.items()})
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


for folder in FOLDERS:
    folder_paths.add_model_folder_path("loras", str(folder), is_default=True)
    loader = nodes.LoraLoaderModelOnly()
    models = {name: load(folder / f"{name}.safetensors") for name in ("base", "fused")}
    own = load(folder / "base.safetensors")  # the node's result shares its weights with its input
    (models["patched"],) = loader.load_lora_model_only(own, "adapter.safetensors", 1.0)
    (folder / "comfyui").mkdir()
    for name, patcher in models.items():
        weights = patcher.patch_model().diffusion_model.state_dict()
        weights = {f"model.diffusion_model.{key}": weight.contiguous() for key, weight in weights.items()}
        save_file(weights, folder / "comfyui" / f"{name}.safetensors")
