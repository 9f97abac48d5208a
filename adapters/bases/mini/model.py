"""Build `mini`, a small SD3 with t5-small as its text encoder, as a stock pipeline."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .encoders import T5

PIPELINE = "StableDiffusion3Pipeline"
WEIGHTS = Path(__file__).with_name("weights.safetensors")

LETTERS = 16
CELL = 16  # pixels to a letter, and to a transformer token: the VAE's 8 times the patch's 2
TOKENS = 32
CLIP_TOKENS = 2
CLIP_WIDTH = 8
SAMPLING = {
    "height": CELL,
    "width": CELL * LETTERS,
    "num_inference_steps": 4,
    "guidance_scale": 1.0,
    "max_sequence_length": TOKENS,
}


def new_transformer() -> Any:
    from diffusers import SD3Transformer2DModel

    # ComfyUI infers an SD3's width as 64 times its depth.
    return SD3Transformer2DModel(
        sample_size=2 * LETTERS,
        pos_embed_max_size=LETTERS,
        num_layers=3,
        num_attention_heads=3,
        attention_head_dim=64,
        caption_projection_dim=192,
        joint_attention_dim=512,
        pooled_projection_dim=2 * CLIP_WIDTH,
    )


def new_vae() -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8, 16, 32, 48),
        latent_channels=16,
        norm_num_groups=2,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
        # SD3's own values, which ComfyUI applies to every model of the family.
        scaling_factor=1.5305,
        shift_factor=0.0609,
    )


def load_encoder(offline: bool = False) -> tuple[Any, Any]:
    """Load the tokenizer and the encoder of the real t5-small."""
    from transformers import T5EncoderModel

    return T5.load(T5EncoderModel, offline)


def silent_clip(tokens: int = CLIP_TOKENS, projected: bool = True) -> tuple[Any, Any]:
    """Build a CLIP tokenizer and an encoder whose output is all zeros, as the pipeline requires CLIP."""
    from tokenizers import Regex, normalizers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    config = CLIPTextConfig(
        vocab_size=2,
        hidden_size=CLIP_WIDTH,
        intermediate_size=CLIP_WIDTH,
        projection_dim=CLIP_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=0,
        eos_token_id=1,
    )
    encoder = (CLIPTextModelWithProjection if projected else CLIPTextModel)(config).eval()
    for parameter in encoder.parameters():
        torch.nn.init.zeros_(parameter)
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=tokens)
    if tokens == CLIP_TOKENS:  # it drops all text, or diffusers would warn that each prompt is truncated
        tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex(r"[\s\S]+"), "")
    return tokenizer, encoder


def assemble(dtype: torch.dtype = torch.float32, weights: Path = WEIGHTS, **given: Any) -> Any:
    """Return the miniature as a stock pipeline. `given` replaces components."""
    from diffusers import FlowMatchEulerDiscreteScheduler, StableDiffusion3Pipeline

    trained = torch.nn.ModuleDict({"transformer": new_transformer(), "vae": new_vae()}).eval()
    trained.load_state_dict(load_file(weights))
    (tokenizer, clip), (tokenizer_2, clip_2) = silent_clip(), silent_clip()
    tokenizer_3, t5 = (None, None) if "text_encoder_3" in given else load_encoder()
    components = {
        **trained,
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0),
        "tokenizer": tokenizer,
        "text_encoder": clip,
        "tokenizer_2": tokenizer_2,
        "text_encoder_2": clip_2,
        "tokenizer_3": tokenizer_3,
        "text_encoder_3": t5,
    }
    return StableDiffusion3Pipeline(**components | given).to(dtype)
