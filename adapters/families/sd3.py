"""Stable Diffusion 3 and 3.5."""

from typing import Any

import torch

from .family import Conditioning, Family, Sampling, option, token_ids
from .noising import Noising, flow


class SD3(Family):
    name = "sd3"
    title = "SD3"
    pipeline = "StableDiffusion3Pipeline"
    loader = "SD3LoraLoaderMixin"
    denoiser = "transformer"
    text_stream = r"context_embedder|transformer_blocks\.\d+\.(attn\.add_[kv]_proj|ff_context\..+)"
    entry = "context_embedder"
    checkpoint_kinds = ("sd3", "sd35_medium", "sd35_large")
    comfy_model = "SD3"
    comfy_text = (("clip_l", "clip_g"), ("t5xxl",))
    comfy_padding = 77

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> Conditioning:
        embeds, _, pooled, _ = pipe.encode_prompt(
            prompts,
            None,
            None,
            do_classifier_free_guidance=False,
            clip_skip=sampling.get("clip_skip"),
            max_sequence_length=option(pipe, sampling, "max_sequence_length"),
        )
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        clip, tokens = token_ids(pipe.tokenizer, prompts), option(pipe, sampling, "max_sequence_length")
        if pipe.text_encoder_3 is None:  # the pipeline puts zeros in its place
            return [clip, clip.new_zeros(len(prompts), tokens)]
        return [clip, token_ids(pipe.tokenizer_3, prompts, tokens)]

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return flow(pipe.scheduler, levels, pipe.scheduler.config.num_train_timesteps)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: Conditioning
    ) -> torch.Tensor:
        return pipe.transformer(
            hidden_states=noisy,
            timestep=times,
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
        ).sample
