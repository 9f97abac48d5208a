"""Qwen-Image. Its editing models have the same layers."""

from typing import Any

import torch

from ..encoded_prompts import EncodedPrompts
from ..family import (
    Family,
    Sampling,
    Variant,
    apache,
    embedded_guidance,
    max_tokens,
    padded_ids,
    patch_grid,
)
from ..gate_layers import FeedForward


class QwenImage(Family):
    name = "qwen-image"
    title = "Qwen-Image"
    order = 6
    official_base = "Qwen/Qwen-Image"
    pipelines = ("QwenImagePipeline",)
    loader = "QwenImageLoraLoaderMixin"
    denoiser_class = "QwenImageTransformer2DModel"
    usual_tokens = 70
    text_stream = r"txt_in|transformer_blocks\.\d+\.(attn\.add_[kv]_proj|txt_mlp\..+)"
    entry = "txt_in"
    causal = True
    encoder_layers = 1
    feed_forward = FeedForward(
        "transformer_blocks.0.txt_mlp.net.0.proj", "transformer_blocks.0.txt_mlp.net.2"
    )
    comfy_model = "QwenImage"
    comfy_text = (("qwen25_7b",),)
    comfy_skipped = 34
    negative_guidance = "true_cfg_scale"
    licences = (apache(r"Qwen/Qwen-Image(-2512)?", "Qwen-Image"),)
    untested = (
        "Qwen-Image-Edit, whose text encoder also sees an image, Lightning LoRAs, and text in Chinese",
    )

    def default_sampling(self, variant: Variant) -> Sampling:
        if variant.denoiser.config.guidance_embeds:
            return {"guidance_scale": 4.0, "true_cfg_scale": 1.0}
        if "lightning" in variant.names or "distill" in variant.names:
            return {"num_inference_steps": 8, "true_cfg_scale": 1.0}
        return {"negative_prompt": " "}  # without one, the pipeline applies no guidance

    def guidance_argument(self, variant: Variant) -> str:
        return "guidance_scale" if variant.denoiser.config.guidance_embeds else "true_cfg_scale"

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        tokens, mask = pipe.encode_prompt(prompts, max_sequence_length=max_tokens(pipe, sampling))
        return EncodedPrompts.unmasked(tokens) if mask is None else EncodedPrompts(tokens, mask.bool())

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        start, most = pipe.prompt_template_encode_start_idx, max_tokens(pipe, sampling)
        ids = pipe.tokenizer(list(map(pipe.prompt_template_encode.format, prompts))).input_ids
        return [padded_ids(row[start : start + most] for row in ids)]

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        return {"prompt_embeds": text.tokens, "prompt_embeds_mask": text.mask}

    def conditioning(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, text: EncodedPrompts
    ) -> dict[str, Any]:
        return {
            "guidance": embedded_guidance(pipe, sampling, noisy),
            "encoder_hidden_states_mask": text.mask,
            "img_shapes": [[(1, *patch_grid(pipe, sampling))]] * len(noisy),
        }


FAMILY = QwenImage()
