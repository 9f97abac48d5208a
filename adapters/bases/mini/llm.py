"""Build `mini-llm`, a small Z-Image with a real language model as its text encoder, as a stock pipeline."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .encoders import SMOL
from .model import CELL, LETTERS, WEIGHTS, new_vae

PIPELINE = "ZImagePipeline"
LLM_WEIGHTS = WEIGHTS.with_name("llm.safetensors")

LAYERS = 8  # of the language model's 30. The pipeline reads the output of the last but one.
WIDTH, DIM = 576, 256  # of the language model, and of the transformer
TOKENS = 128  # of which the chat template takes 29
SAMPLING = {
    "height": CELL,
    "width": CELL * LETTERS,
    "num_inference_steps": 4,
    "guidance_scale": 0.0,
    "max_sequence_length": TOKENS,
}


def new_transformer() -> Any:
    from diffusers import ZImageTransformer2DModel

    # The real model's rotary frequencies are too slow to tell sixteen cells apart.
    return ZImageTransformer2DModel(
        dim=DIM,
        n_layers=3,
        n_heads=8,
        n_kv_heads=8,
        cap_feat_dim=WIDTH,
        rope_theta=32.0,
        axes_dims=[8, 12, 12],
    )


def new_encoder() -> Any:
    """Build the encoder without its weights, and without asking the Hub for its sizes."""
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=WIDTH,
        intermediate_size=1536,
        num_hidden_layers=LAYERS,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    return LlamaModel(config)


def load_encoder(offline: bool = False) -> tuple[Any, Any]:
    """Load the tokenizer and the first LAYERS of the real SmolLM2."""
    from transformers import LlamaModel

    return SMOL.load(LlamaModel, offline, num_hidden_layers=LAYERS, dtype=torch.float32)


def load_vae() -> Any:
    """Load the VAE, which the two miniatures share."""
    weights = {name[4:]: tensor for name, tensor in load_file(WEIGHTS).items() if name.startswith("vae.")}
    (vae := new_vae()).load_state_dict(weights)
    return vae.eval()


def assemble(dtype: torch.dtype = torch.float32, weights: Path = LLM_WEIGHTS, **given: Any) -> Any:
    """Return the miniature as a stock pipeline. `given` replaces components."""
    from diffusers import FlowMatchEulerDiscreteScheduler, ZImagePipeline

    trained = torch.nn.ModuleDict({"transformer": new_transformer()}).eval()
    trained.load_state_dict(load_file(weights))
    tokenizer, encoder = (None, None) if "text_encoder" in given else load_encoder()
    components = {
        **trained,
        "vae": load_vae(),
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0),
        "tokenizer": tokenizer,
        "text_encoder": encoder,
    }
    return ZImagePipeline(**components | given).to(dtype)
