"""Build the miniature's networks, and assemble them into a stock pipeline."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from ....core.errors import GlyphsafeError

ENCODER = "google-t5/t5-small"
ENCODER_FILES = ("model.safetensors", "spiece.model", "tokenizer.json", "tokenizer_config.json")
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


def fetch_encoder(offline: bool = False) -> Path:
    """Return t5-small's folder in the Hub's cache, after downloading whatever it lacks unless `offline`.

    Given the Hub id in place of this folder, transformers asks the Hub even when it is told not to.
    """
    folder = Path(hf_hub_download(ENCODER, "config.json", local_files_only=offline)).parent
    for name in ENCODER_FILES:  # the cache names the folder after its commit
        hf_hub_download(ENCODER, name, revision=folder.name, local_files_only=offline)
    return folder


def load_encoder(offline: bool = False) -> tuple[Any, Any]:
    """Load the tokenizer and the encoder of the real t5-small."""
    from transformers import AutoTokenizer, T5EncoderModel

    try:
        folder = fetch_encoder(offline)
        encoder = T5EncoderModel.from_pretrained(folder, use_safetensors=True)
        return AutoTokenizer.from_pretrained(folder), encoder
    except OSError as error:
        raise GlyphsafeError(
            f"The miniature's text encoder is not on this machine and could not be downloaded: "
            f"go online, or run `hf download {ENCODER}` where you can and copy the Hub's cache."
        ) from error


def silent_clip(tokens: int = CLIP_TOKENS, projected: bool = True) -> tuple[Any, Any]:
    """Build a CLIP tokenizer and an encoder whose output is all zeros, as the pipeline requires CLIP."""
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
    return CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=tokens), encoder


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
