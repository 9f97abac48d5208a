"""Stable Diffusion XL."""

from typing import Any, ClassVar

import torch

from .family import Conditioning, Family, Sampling, image_size, option, token_ids


class SDXL(Family):
    name = "sdxl"
    title = "SDXL"
    pipeline = "StableDiffusionXLPipeline"
    loader = "StableDiffusionXLLoraLoaderMixin"
    denoiser = "unet"
    text_stream = entry = r".+\.attn2\.to_[kv]"
    text_keys = r".+\.attn2\.to_k"
    checkpoint_kinds = ("xl_base",)
    comfy_model = "SDXL"
    comfy_text = (("clip_g",),)
    # Community checkpoints often fine-tune both encoders.
    checkpoint_parts: ClassVar[dict[str, str]] = {
        "text_encoder": "conditioner.embedders.0.",
        "text_encoder_2": "conditioner.embedders.1.",
    }

    def keys(self, path: str) -> tuple[str, str]:
        # ComfyUI maps no attention layer from diffusers' usual keys; both read these.
        stem = "lora_unet_" + path.replace(".", "_")
        return f"{stem}.lora_down.weight", f"{stem}.lora_up.weight"

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> Conditioning:
        embeds, _, pooled, _ = pipe.encode_prompt(
            prompts, do_classifier_free_guidance=False, clip_skip=sampling.get("clip_skip")
        )
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        return [token_ids(pipe.tokenizer_2, prompts)]  # both encoders cut a prompt alike

    def encode_negative(self, pipe: Any, sampling: Sampling) -> Conditioning:
        text = super().encode_negative(pipe, sampling)
        if sampling.get("negative_prompt") is None and pipe.config.force_zeros_for_empty_prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in text.items()}
        return text

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: Conditioning
    ) -> torch.Tensor:
        size = image_size(pipe, sampling)
        framing = noisy.new_tensor([*size, 0, 0, *size]).expand(len(noisy), -1)  # original, crop, target
        guidance = None
        if width := pipe.unet.config.time_cond_proj_dim:  # a distilled model takes its guidance as input
            scale = torch.full(times.shape, option(pipe, sampling, "guidance_scale") - 1.0)
            guidance = pipe.get_guidance_scale_embedding(scale, embedding_dim=width).to(noisy)
        return pipe.unet(
            noisy,
            times,
            encoder_hidden_states=text["prompt_embeds"],
            timestep_cond=guidance,
            added_cond_kwargs={"text_embeds": text["pooled_prompt_embeds"], "time_ids": framing},
        ).sample
