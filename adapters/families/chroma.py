"""Chroma, a pruned FLUX.1-schnell that uses only T5 and masks its padding."""

from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from ..encoded_prompts import EncodedPrompts
from ..family import (
    MMDiT,
    Sampling,
    Variant,
    apache,
    grid_places,
    max_tokens,
    patch_grid,
    token_ids,
)
from .flux import Flux


class Chroma(MMDiT):
    name = "chroma"
    title = "Chroma"
    order = 8
    official_base = "lodestones/Chroma1-HD"
    pipelines = ("ChromaPipeline",)
    loader = Flux.loader
    denoiser_class = "ChromaTransformer2DModel"
    text_keys = Flux.text_keys
    encoder_layers = 1
    checkpoint_kinds = ("chroma",)
    comfy_model = "Chroma"
    comfy_guidance = 0.0
    comfy_text = (("t5xxl",),)
    recipe: ClassVar = Flux.recipe
    licences = (apache(r"lodestones/Chroma(1-(HD|Base|Flash))?", "Chroma"),)
    untested = ("Chroma's other editions, and Chroma Radiance",)

    def default_sampling(self, variant: Variant) -> Sampling:
        return {"num_inference_steps": 8, "guidance_scale": 1.0} if "flash" in variant.names else {}

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        tokens = max_tokens(pipe, sampling)
        found = pipe.encode_prompt(prompts, do_classifier_free_guidance=False, max_sequence_length=tokens)
        return EncodedPrompts(found[0], found[2].bool())

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        return [token_ids(pipe.tokenizer, prompts, max_tokens(pipe, sampling))]

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        return {"prompt_embeds": text.tokens, "prompt_attention_mask": _stock_mask(text)}

    def conditioning(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, text: EncodedPrompts
    ) -> dict[str, Any]:
        return {
            "attention_mask": pad(_stock_mask(text), (0, noisy.shape[1]), value=1),
            "txt_ids": noisy.new_zeros(text.length, 3),
            "img_ids": grid_places(1, *patch_grid(pipe, sampling)).to(noisy),
        }


def _stock_mask(text: EncodedPrompts) -> torch.Tensor:
    return text.mask.to(text.tokens.dtype)


FAMILY = Chroma()
