"""DeepFloyd IF's first stage, which decides the text. The later stages only enlarge its picture."""

import inspect
from typing import Any

import torch

from .family import Conditioning, Family, Sampling, option, token_ids

TOKENS = 77  # fixed in the pipeline


class DeepFloyd(Family):
    name = "deepfloyd"
    title = "DeepFloyd IF"
    pipeline = "IFPipeline"
    loader = "StableDiffusionLoraLoaderMixin"
    denoiser = "unet"
    text_stream = r"encoder_hid_proj|add_embedding\.proj|.+\.add_[kv]_proj"
    entry = "encoder_hid_proj"
    # The paper names IF's cross-attention, whose keys and values have layers of their own.
    paper_layers = ("to_q", "add_k_proj", "add_v_proj", "to_out.0")
    undecoded = "pt"

    def owns(self, pipe: Any) -> bool:
        # Stable Diffusion 1 has the same loader, and the later stages take a second picture's channels.
        return super().owns(pipe) and not hasattr(pipe, "vae") and pipe.unet.config.in_channels == 3

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> Conditioning:
        # The pipeline's own wrapper switches gradients off, which training the encoder needs.
        embeds, _ = inspect.unwrap(type(pipe).encode_prompt)(
            pipe,
            prompts,
            do_classifier_free_guidance=False,
            clean_caption=option(pipe, sampling, "clean_caption"),
        )
        return {"prompt_embeds": embeds}

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        cleaned = pipe._text_preprocessing(prompts, clean_caption=option(pipe, sampling, "clean_caption"))
        return [token_ids(pipe.tokenizer, cleaned, TOKENS)]

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: Conditioning
    ) -> torch.Tensor:
        """The result has twice the channels of `noisy`: the noise, then its variance."""
        return pipe.unet(noisy, times, encoder_hidden_states=text["prompt_embeds"]).sample
