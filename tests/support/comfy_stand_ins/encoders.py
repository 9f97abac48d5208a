"""ComfyUI's own text encoders, tiny or with the miniature's weights."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import comfy.sd
import comfy.sdxl_clip
import comfy.supported_models
import comfy.supported_models_base
import comfy.text_encoders.flux
import comfy.text_encoders.sd3_clip
import torch
from comfy.text_encoders import ernie, ideogram4, krea2, llama, lumina2, pixart_t5, qwen_image, z_image
from safetensors.torch import load_file
from transformers import AutoTokenizer

from . import vocabularies
from .registry import node, with_weights


class MiniTokenizer:
    def __init__(self, **_):
        self.t5xxl = comfy.text_encoders.sd3_clip.T5XXLTokenizer(min_length=32)

    def tokenize_with_weights(self, text, *_, **__):
        return {"l": [[(0, 1.0), (1, 1.0)]], "t5xxl": self.t5xxl.tokenize_with_weights(text)}


class MiniEncoder(comfy.text_encoders.sd3_clip.SD3ClipModel):
    """The miniature's T5 as ComfyUI's own, in SD3's layout. Its CLIPs give two tokens of zeros."""

    def __init__(self, **options):
        super().__init__(clip_l=False, clip_g=False, **options)
        self.clip_l = SimpleNamespace(set_clip_options=lambda _: None, reset_clip_options=lambda: None)

    def encode_token_weights(self, tokens):
        encoded = self.t5xxl.encode_token_weights(tokens["t5xxl"])[0]
        return torch.cat([torch.zeros(1, 2, 512), encoded], 1), torch.zeros(1, 16)


@cache
def mini_clip(folder):
    config = json.loads(Path(folder, "text_encoder_3", "config.json").read_text())
    target = comfy.supported_models_base.ClipTarget(MiniTokenizer, MiniEncoder)
    clip = comfy.sd.CLIP(target, model_options={"t5xxl_model_config": config, "dtype": torch.float32})
    assert not clip.cond_stage_model.t5xxl.load_sd(load_file(f"{folder}/text_encoder_3/model.safetensors"))[0]
    return clip


@dataclass
class SmolConfig(llama.Qwen3_4BConfig):
    """The first layers of SmolLM2-135M, which is a plain Llama."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 8
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e5
    head_dim, q_norm, k_norm = 64, None, None


@cache
def mini_llm_clip(folder):
    """The language model of mini-llm as ComfyUI's own, in the place of Z-Image's Qwen."""
    own = AutoTokenizer.from_pretrained(folder, subfolder="tokenizer")
    chat = [{"role": "user", "content": "{}"}]

    class Tokenizer(z_image.ZImageTokenizer):
        def __init__(self, **options):
            super().__init__(**options)
            self.llama_template = own.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            self.qwen3_4b.tokenizer, self.qwen3_4b.pad_token = own, own.pad_token_id

    target = comfy.supported_models_base.ClipTarget(Tokenizer, z_image.te())
    with with_weights(), patch.object(llama, "Qwen3_4BConfig", SmolConfig):
        clip = comfy.sd.CLIP(target, model_options={"dtype": torch.float32})
    encoder, weights = clip.cond_stage_model.qwen3_4b, load_file(f"{folder}/text_encoder/model.safetensors")
    encoder.special_tokens = {"pad": 0}  # the model's own padding also ends a turn of the chat
    assert not any(encoder.load_sd({f"model.{name}": weight for name, weight in weights.items()}))
    return clip


@node({"family": "STRING"}, ("CLIP",))
def TestClip(family):
    """ComfyUI's own tokenizers and encoders, narrow and with random weights.

    After the family may come `long`, for Long-CLIP, or one of torch's types.
    """
    family, _, kind = family.partition(" ")
    clip = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1}
    options = {"clip_l_model_config": clip, "clip_g_model_config": clip, "t5xxl_model_config": t5}
    if family == "sdxl":
        options["clip_g_model_config"] = clip | {"projection_dim": 32}
    if family == "sd3":  # whose CLIP tokens are always padded to this width
        t5["d_model"] = 4096
    if kind == "long":
        options["clip_l_model_config"] = clip | {"max_position_embeddings": 248}
    causal = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    causal["num_hidden_layers"] = {"flux2": 28, "krea2": 36, "ideogram4": 36}.get(family, 3)
    languages = "qwen3_4b", "qwen25_7b", "qwen3vl_4b", "qwen3vl_8b", "gemma2_2b", "ministral3_3b"
    options |= {f"{name}_model_config": causal for name in languages}
    parts = {
        "z-image": (z_image.ZImageTokenizer, z_image.te()),
        "qwen-image": (qwen_image.QwenImageTokenizer, qwen_image.te()),
        "flux2": (comfy.text_encoders.flux.KleinTokenizer, comfy.text_encoders.flux.klein_te()),
        "krea2": (krea2.Krea2Tokenizer, krea2.te()),
        "lumina2": (lumina2.LuminaTokenizer, lumina2.te()),
        "ideogram4": (ideogram4.Ideogram4Tokenizer, ideogram4.te()),
        "ernie-image": (ernie.ErnieTokenizer, ernie.te()),
        "chroma": (pixart_t5.PixArtTokenizer, pixart_t5.pixart_te()),
        "sd3": (comfy.text_encoders.sd3_clip.SD3Tokenizer, comfy.text_encoders.sd3_clip.SD3ClipModel),
        "sdxl": (comfy.sdxl_clip.SDXLTokenizer, comfy.sdxl_clip.SDXLClipModel),
        "flux": (comfy.text_encoders.flux.FluxTokenizer, comfy.text_encoders.flux.FluxClipModel),
    }
    target = comfy.supported_models_base.ClipTarget(*parts[family])
    data = {"clip_l_max_length": 248} if kind == "long" else {}
    data |= {"spiece_model": vocabularies.gemma()} if family == "lumina2" else {}
    dtype = torch.float32 if kind in ("", "long") else getattr(torch, kind)
    with (
        with_weights(),
        patch.object(comfy.text_encoders.flux, "load_mistral_tokenizer", vocabularies.mistral),
    ):
        made = comfy.sd.CLIP(target, tokenizer_data=data, model_options={**options, "dtype": dtype})
    generator = torch.Generator().manual_seed(0)
    for name, weight in made.cond_stage_model.named_parameters():
        if ".visual." in name:  # Qwen's vision tower has one size, and is never run
            weight.data = torch.empty(0)
            continue
        weight.data = (0.2 * torch.randn(weight.shape, generator=generator)).to(dtype)
        # A real encoder's tokens share a direction, which a gate needs where no layer before it has a bias.
        if family == "ernie-image" and "embed_tokens" in name:
            weight.data += 0.3
    return (made,)
