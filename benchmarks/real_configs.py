"""Write each family's official base as a diffusers folder of configurations, with no weights."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from glyphsafe.adapters.bases.pretrained import INDEX, MODULAR_INDEX
from glyphsafe.core.files import write_json

T5_XXL = {
    "d_model": 4096,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_4B |= {"tie_word_embeddings": True}
QWEN_VL_7B = {
    "text_config": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "vision_config": {"hidden_size": 1280},
}
QWEN3_VL_4B = {
    "text_config": QWEN3_4B | {"rope_parameters": {"rope_type": "default", "mrope_section": [24, 20, 20]}},
    "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560},
    "tie_word_embeddings": True,
}
QWEN3_VL_8B = {
    "text_config": {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    "vision_config": {"out_hidden_size": 4096},
}
MINISTRAL_3B = {
    "model_type": "ministral3",
    "hidden_size": 3072,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
}
ERNIE = {"hidden_size": 4096, "num_attention_heads": 32, "num_layers": 36, "ffn_hidden_size": 12288}
KLEIN_4B = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
PIPELINES: dict[str, tuple[str, dict[str, tuple[str, dict[str, Any]]]]] = {
    "sd3": (
        "StableDiffusion3Pipeline",
        {
            "transformer": (
                "SD3Transformer2DModel",
                {
                    "num_layers": 24,
                    "num_attention_heads": 24,
                    "caption_projection_dim": 1536,
                    "pos_embed_max_size": 192,
                },
            ),
            "text_encoder": ("CLIPTextModelWithProjection", {**CLIP_L, "projection_dim": 768}),
            "text_encoder_2": ("CLIPTextModelWithProjection", {**CLIP_G, "projection_dim": 1280}),
            "text_encoder_3": ("T5EncoderModel", T5_XXL),
            "vae": ("AutoencoderKL", {**VAE, "latent_channels": 16}),
        },
    ),
    "sdxl": (
        "StableDiffusionXLPipeline",
        {
            "unet": (
                "UNet2DConditionModel",
                {
                    "sample_size": 128,
                    "block_out_channels": (320, 640, 1280),
                    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
                    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
                    "transformer_layers_per_block": (1, 2, 10),
                    "attention_head_dim": (5, 10, 20),
                    "cross_attention_dim": 2048,
                    "use_linear_projection": True,
                    "addition_embed_type": "text_time",
                    "addition_time_embed_dim": 256,
                    "projection_class_embeddings_input_dim": 2816,
                },
            ),
            "text_encoder": ("CLIPTextModel", CLIP_L),
            "text_encoder_2": ("CLIPTextModelWithProjection", {**CLIP_G, "projection_dim": 1280}),
            "vae": ("AutoencoderKL", VAE),
        },
    ),
    "flux": (
        "FluxPipeline",
        {
            "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
            "text_encoder": ("CLIPTextModel", CLIP_L),
            "text_encoder_2": ("T5EncoderModel", T5_XXL),
            "vae": ("AutoencoderKL", {**VAE, "latent_channels": 16}),
        },
    ),
    "deepfloyd": (
        "IFPipeline",
        {
            "unet": (
                "UNet2DConditionModel",
                {
                    "sample_size": 64,
                    "in_channels": 3,
                    "out_channels": 6,
                    "block_out_channels": (704, 1408, 2112, 2816),
                    "layers_per_block": 3,
                    "down_block_types": ("ResnetDownsampleBlock2D", *["SimpleCrossAttnDownBlock2D"] * 3),
                    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
                    "up_block_types": (*["SimpleCrossAttnUpBlock2D"] * 3, "ResnetUpsampleBlock2D"),
                    "attention_head_dim": 64,
                    "encoder_hid_dim": 4096,
                    "cross_attention_dim": 2816,
                    "cross_attention_norm": "group_norm",
                    "addition_embed_type": "text",
                    "resnet_time_scale_shift": "scale_shift",
                    "act_fn": "gelu",
                },
            ),
            "text_encoder": ("T5EncoderModel", T5_XXL),
        },
    ),
    "z-image": (
        "ZImagePipeline",
        {
            "transformer": ("ZImageTransformer2DModel", {}),
            "text_encoder": ("Qwen3Model", QWEN3_4B),
            "vae": ("AutoencoderKL", {**VAE, "latent_channels": 16}),
        },
    ),
    "qwen-image": (
        "QwenImagePipeline",
        {
            "transformer": ("QwenImageTransformer2DModel", {}),
            "text_encoder": ("Qwen2_5_VLForConditionalGeneration", QWEN_VL_7B),
            "vae": ("AutoencoderKLQwenImage", {}),
        },
    ),
    "flux2": (
        "Flux2KleinPipeline",
        {
            "transformer": ("Flux2Transformer2DModel", {**KLEIN_4B, "guidance_embeds": False}),
            "text_encoder": ("Qwen3ForCausalLM", QWEN3_4B),
            "vae": ("AutoencoderKLFlux2", {}),
        },
    ),
    "chroma": (
        "ChromaPipeline",
        {
            "transformer": ("ChromaTransformer2DModel", {}),
            "text_encoder": ("T5EncoderModel", T5_XXL),
            "vae": ("AutoencoderKL", {**VAE, "latent_channels": 16}),
        },
    ),
    "flux3": (
        "Flux3DistilledModularPipeline",
        {
            "transformer": ("Flux3Transformer2DModel", {"flow_map": True}),
            "text_encoder": ("Qwen3VLForConditionalGeneration", QWEN3_VL_4B),
            "vae": ("AutoencoderKLFlux2", {}),
        },
    ),
    "krea2": (
        "Krea2Pipeline",
        {
            "transformer": ("Krea2Transformer2DModel", {}),
            "text_encoder": ("Qwen3VLModel", QWEN3_VL_4B),
            "vae": ("AutoencoderKLQwenImage", {}),
        },
    ),
    "qwen-image-2.1": (
        "QwenImage21Pipeline",
        {
            "transformer": ("QwenImage21Transformer2DModel", {}),
            "text_encoder": ("Qwen3VLForConditionalGeneration", QWEN3_VL_8B),
            "vae": ("AutoencoderKLQwenImage21", {}),
        },
    ),
    "lumina2": (
        "Lumina2Pipeline",
        {
            "transformer": ("Lumina2Transformer2DModel", {"cap_feat_dim": 2304}),
            "text_encoder": ("Gemma2Model", {}),
            "vae": ("AutoencoderKL", {**VAE, "latent_channels": 16}),
        },
    ),
    "ideogram4": (
        "Ideogram4Pipeline",
        {
            "transformer": ("Ideogram4Transformer2DModel", {}),
            "unconditional_transformer": ("Ideogram4Transformer2DModel", {}),
            "text_encoder": ("Qwen3VLModel", QWEN3_VL_8B),
            "vae": ("AutoencoderKLFlux2", {}),
        },
    ),
    "ernie-image": (
        "ErnieImagePipeline",
        {
            "transformer": ("ErnieImageTransformer2DModel", {**ERNIE, "text_in_dim": 3072}),
            "text_encoder": ("Mistral3Model", {"text_config": MINISTRAL_3B}),
            "vae": ("AutoencoderKLFlux2", {}),
        },
    ),
}
DISTILLED = "flux2", "krea2"  # whose index says so


def write_outline(family: str, folder: Path) -> Path:
    """Write the family's folder. glyphsafe can plan for it, but cannot load it."""
    import diffusers
    import transformers

    pipeline, parts = PIPELINES[family]
    index: dict[str, Any] = {
        "_class_name": pipeline,
        **({"is_distilled": True} if family in DISTILLED else {}),
    }
    for name, (kind, settings) in parts.items():
        if name.startswith("text_encoder"):
            getattr(transformers, kind).config_class(**deepcopy(settings)).save_pretrained(folder / name)
        else:
            with torch.device("meta"):
                getattr(diffusers, kind)(**settings).save_config(folder / name)
        index[name] = ["transformers" if name.startswith("text_encoder") else "diffusers", kind]
    write_json(folder / (MODULAR_INDEX if "Modular" in pipeline else INDEX), index)
    return folder
