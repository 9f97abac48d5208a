"""Loaders of tiny models, and of the miniature."""

import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import comfy.latent_formats
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch
from safetensors.torch import load_file

from .encoders import TestClip, mini_clip, mini_llm_clip
from .formats import STORED
from .registry import node, ours, with_weights

DEVICES = comfy.model_management.get_torch_device(), torch.device("cpu")  # to run on, and to rest on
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
FLUX = {"hidden_size": 128, "num_heads": 1, "depth": 2, "depth_single_blocks": 1, "vec_in_dim": None}
FLUX2 = FLUX | {
    "in_channels": 128,
    "out_channels": 128,
    "patch_size": 1,
    "context_in_dim": 96,
    "mlp_ratio": 3.0,
}
FLUX2 |= {
    "axes_dim": [32] * 4,
    "theta": 2000,
    "txt_ids_dims": [3],
    "guidance_embed": False,
    "qkv_bias": False,
}
FLUX2 |= {"global_modulation": True, "mlp_silu_act": True, "ops_bias": False}
CHROMA = FLUX | {
    "in_channels": 64,
    "out_channels": 64,
    "patch_size": 2,
    "context_in_dim": 32,
    "mlp_ratio": 4.0,
}
CHROMA |= {"axes_dim": [16, 56, 56], "theta": 10000, "txt_ids_dims": [], "qkv_bias": True}
CHROMA |= {"in_dim": 64, "out_dim": 128, "hidden_dim": 32, "n_layers": 1}
Z_IMAGE = {"in_channels": 16, "qk_norm": True, "z_image_modulation": True, "time_scale": 1000.0}
Z_IMAGE |= {
    "ffn_dim_multiplier": 8 / 3,
    "multiple_of": 1,
    "pad_tokens_multiple": 32,
    "axes_lens": [1536, 512, 512],
}
Z_SIZES = {  # of tiny.z_image() and of mini-llm, by their width
    96: {"n_layers": 2, "n_heads": 2, "cap_feat_dim": 32, "axes_dims": [16] * 3, "rope_theta": 256.0},
    256: {"n_layers": 3, "n_heads": 8, "cap_feat_dim": 576, "axes_dims": [8, 12, 12], "rope_theta": 32.0},
}
# The names that ComfyUI's own maps from diffusers leave out.
RENAMED = {"linear_1": "in_layer", "linear_2": "out_layer", "linear": "lin"}
KREA2 = {"features": 64, "txtdim": 32, "heads": 2, "kvheads": 1, "layers": 2, "txtheads": 2, "txtkvheads": 2}
LUMINA2 = {"in_channels": 16, "qk_norm": True, "dim": 96, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1}
LUMINA2 |= {"cap_feat_dim": 32, "axes_dims": [16] * 3, "multiple_of": 1}
IDEOGRAM4 = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "intermediate_size": 64}
IDEOGRAM4 |= {"adaln_dim": 16, "llm_features_dim": 13 * 32, "mrope_section": (6, 5, 5)}
ERNIE = {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 3, "ffn_hidden_size": 128}
ERNIE |= {"text_in_dim": 32, "rope_axes_dim": (8, 12, 12)}
# ComfyUI has no whole map from diffusers for these. The pack's own is not used here, as it is under test.
KREA2_NAMES = {
    "^text_fusion": "txtfusion",
    "^transformer_blocks": "blocks",
    "^img_in": "first",
    "^time_embed.linear_1": "tmlp.0",
    "^time_embed.linear_2": "tmlp.2",
    "^time_mod_proj": "tproj.1",
    "^txt_in.norm.weight": "txtmlp.0.scale",
    "^txt_in.linear_1": "txtmlp.1",
    "^txt_in.linear_2": "txtmlp.3",
    "^final_layer.scale_shift_table": "last.modulation.lin",
    "^final_layer.norm.weight": "last.norm.scale",
    "^final_layer": "last",
    "scale_shift_table": "mod.lin",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "norm_([qk]).weight": r"qknorm.\1norm.scale",
}
LUMINA2_NAMES = {
    "^time_caption_embed.timestep_embedder.linear_1": "t_embedder.mlp.0",
    "^time_caption_embed.timestep_embedder.linear_2": "t_embedder.mlp.2",
    "^time_caption_embed.caption_embedder": "cap_embedder",
    "^norm_out.linear_1": "final_layer.adaLN_modulation.1",
    "^norm_out.linear_2": "final_layer.linear",
    "norm1.linear": "adaLN_modulation.1",
    r"\.norm(\d)(\.norm)?": r".attention_norm\1",
    "attn.norm_([qk])": r"attention.\1_norm",
    "attn.to_out.0": "attention.out",
    "attn.to_[qkv]": "attention.qkv",
    "linear_": "w",
}
IDEOGRAM4_NAMES = {"to_out.0": "o", "to_[qkv]": "qkv"}


def renamed(weights, substitutions, rows=None):
    """Return a map as ComfyUI's are. A fused layer has so many `rows` of queries, keys and values."""
    names = {}
    for key in weights:
        name = key
        for pattern, replacement in substitutions.items():
            name = re.sub(pattern, replacement, name)
        at = "qkv".find(key.split(".")[-2].removeprefix("to_")) if ".qkv." in name else None
        names[key] = name if at is None else (name, (0, sum(rows[:at]), rows[at]))
    return names


@with_weights()
def told_its_shape(weights, dtype):
    """Return a model of a family that ComfyUI recognises only at full size, or None for any other."""
    models, names = comfy.supported_models, {}
    if "cap_pad_token" in weights:
        dim = weights["cap_pad_token"].shape[1]
        config = models.ZImage(Z_IMAGE | Z_SIZES[dim] | {"dim": dim})
        names = comfy.utils.z_image_to_diffusers(config.unet_config)
    elif "txt_norm.weight" in weights:
        config = models.QwenImage({"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 32})
        names = {key: key for key in weights}
    elif "single_stream_modulation.linear.weight" in weights:
        config, names = models.Flux2(dict(FLUX2)), comfy.utils.flux_to_diffusers(FLUX2)
    elif "distilled_guidance_layer.in_proj.weight" in weights:
        config, names = models.Chroma(dict(CHROMA)), comfy.utils.flux_to_diffusers(CHROMA)
    elif "text_fusion.projector.weight" in weights:
        config = models.Krea2(dict(KREA2))
        names = renamed(weights, KREA2_NAMES) | comfy.utils.krea2_to_diffusers(KREA2)
        weights = {
            key: it.flatten() if re.search(r"\d.scale_shift", key) else it for key, it in weights.items()
        }
    elif "time_caption_embed.caption_embedder.1.weight" in weights:
        config, names = models.Lumina2(dict(LUMINA2)), renamed(weights, LUMINA2_NAMES, (96, 48, 48))
    elif "llm_cond_proj.weight" in weights:
        config, names = models.Ideogram4({}), renamed(weights, IDEOGRAM4_NAMES, (64, 64, 64))
        config.unet_config |= IDEOGRAM4
    elif "layers.0.mlp.linear_fc2.weight" in weights:
        config, names = models.ErnieImage(dict(ERNIE)), {key: key for key in weights}
    else:
        return None
    config.set_inference_dtype(dtype, torch.float32 if dtype.itemsize == 1 else None)
    model = config.get_model({})
    if isinstance(config, models.ZImage):  # whose time embedding has the real model's sizes
        for at in (0, 2):
            shape = weights[f"t_embedder.mlp.{at}.weight"].shape
            model.diffusion_model.t_embedder.mlp[at] = comfy.ops.manual_cast.Linear(*shape[::-1], dtype=dtype)
    if isinstance(config, models.Chroma):  # which makes the real model's 344 modulations, and reads the last
        model.diffusion_model.distilled_guidance_layer.register_forward_hook(lambda _, __, out: out[:, :29])
    model.diffusion_model.pos_embed_max_size = 4  # so that Build samples small pictures, as for the tiny SD3
    held = {
        key: torch.full(weight.shape, torch.nan) for key, weight in model.diffusion_model.state_dict().items()
    }
    for key, weight in weights.items():
        plain = ".".join(RENAMED.get(part, part) for part in key.split("."))
        target = names.get(key.replace("time_guidance_embed", "time_text_embed"), plain)
        name, part, change = (target, None, None) if isinstance(target, str) else (*target, None)[:3]
        (held[name].narrow(*part) if part else held[name]).copy_(change(weight) if change else weight)
    assert not [key for key, weight in held.items() if weight.isnan().any()]
    model.diffusion_model.load_state_dict(held)
    return comfy.model_patcher.CoreModelPatcher(model, *DEVICES)


@node({"path": "STRING", "precision": "STRING"}, ("MODEL",))
def TestModel(path, precision):
    """`path` has diffusers' keys. `precision` is one of torch's types, or of STORED."""
    _let_tiny_gates_act()
    return (STORED.get(precision, lambda model: model)(loaded(path, precision)),)


@node({"path": "STRING"}, ("MODEL", "CLIP"))
def TestSdxl(path):
    """Stands in for the checkpoint loader."""
    return *TestModel(path, "float32"), *TestClip("sdxl")


@cache
def _let_tiny_gates_act():
    """With a random encoder or 30 prompts, a gate acts on most of its words only if it may harm others.

    No random start of its classifier is any good then, so only one is tried, and not eight.
    """
    building, decision = ours("comfy_nodes.building"), ours("training.methods.gate.decision")

    def build_gate(host, plan, settings, max_harm, seed, strict=building.build_gate):
        if host.miniature and settings.least_prompts > 30:
            return strict(host, plan, settings, max_harm, seed)
        with patch.multiple(decision, STARTS=1, POOR=torch.inf):
            return strict(host, plan, settings, 1, seed)

    building.build_gate = build_gate


def loaded(path, precision):
    weights, dtype = load_file(path), getattr(torch, precision, torch.float32)
    if patcher := told_its_shape(weights, dtype):
        return patcher
    if "conv_in.weight" in weights:
        config = comfy.supported_models.SDXL(SDXL)
        config.unet_config["num_head_channels"] = 16
        config.set_inference_dtype(dtype, torch.float32 if dtype.itemsize == 1 else None)
        with with_weights():
            model, names = config.get_model({}), comfy.utils.unet_to_diffusers(SDXL)
            model.diffusion_model.load_state_dict({names[key]: weight for key, weight in weights.items()})
        model.embedder.dim = 8  # of each of the picture's sizes
        model.diffusion_model.pos_embed_max_size = 4  # so that Build samples small pictures
        return comfy.model_patcher.CoreModelPatcher(model, *DEVICES)
    patcher = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": dtype})
    vars(patcher.model.diffusion_model).setdefault("pos_embed_max_size", 4)
    return patcher


@node({"folder": "STRING", "precision": "STRING"}, ("MODEL", "CLIP", "VAE"))
def TestMiniature(folder, precision):
    from diffusers import AutoencoderKL

    _let_tiny_gates_act()
    vae = AutoencoderKL.from_pretrained(folder, subfolder="vae")
    wrapped = SimpleNamespace(
        decode=lambda latent: (vae.decode(latent).sample / 2 + 0.5).clamp(0, 1).movedim(1, 3),
        encode=lambda pixels: vae.encode(2 * pixels.movedim(3, 1) - 1).latent_dist.mean,
        spacial_compression_encode=lambda: 8,
    )
    (model,) = TestModel(f"{folder}/transformer/diffusion_pytorch_model.safetensors", precision)
    if Path(folder, "text_encoder_3").exists():
        return model, mini_clip(folder), wrapped
    # The miniatures share SD3's VAE, and ComfyUI gives Z-Image FLUX's.
    model.model.latent_format = comfy.latent_formats.SD3()
    return model, mini_llm_clip(folder), wrapped
