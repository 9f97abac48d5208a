"""FLUX.1, both dev and schnell."""

from typing import Any, ClassVar

import torch

from ..encoded_prompts import EncodedPrompts
from ..family import (
    Licence,
    MMDiT,
    Sampling,
    Variant,
    apache,
    embedded_guidance,
    grid_places,
    max_tokens,
    patch_grid,
    token_ids,
)


class Flux(MMDiT):
    name = "flux"
    title = "FLUX"
    order = 3
    official_base = "black-forest-labs/FLUX.1-dev"
    pipelines = ("FluxPipeline",)
    loader = "FluxLoraLoaderMixin"
    denoiser_class = "FluxTransformer2DModel"
    reads_clip = "its pooled vector"
    # In a single-stream block, the prompt's tokens come first.
    text_keys = r".+\.add_k_proj|single_transformer_blocks\.\d+\.attn\.to_k"
    checkpoint_kinds = ("flux-dev", "flux-schnell")
    comfy_model = "Flux"
    comfy_text = (("t5xxl",),)
    comfy_padding = 256
    negative_guidance = "true_cfg_scale"
    recipe: ClassVar = {"refine": {"keep_prompts": 3500}}  # each prompt takes 4 MB of the cache
    licences = (
        Licence(
            bases=r"black-forest-labs/FLUX\.1-dev",
            id="other",
            name="flux-1-dev-non-commercial-license",
            needs_copy=True,
            terms="FLUX.1-dev is under its Non-Commercial License, which also binds this adapter: it allows "
            "no commercial or production use. Your rights come from Black Forest Labs.",
        ),
        apache(r"black-forest-labs/FLUX\.1-schnell", "FLUX.1-schnell"),
    )
    untested = (
        "Whichever of FLUX.1-dev and schnell is not the base, and the Fill, Canny, Depth and Kontext models",
    )

    def default_sampling(self, variant: Variant) -> Sampling:
        if variant.denoiser.config.guidance_embeds:
            return {}
        return {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256}  # schnell

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        embeds, pooled, _ = pipe.encode_prompt(prompts, max_sequence_length=max_tokens(pipe, sampling))
        return EncodedPrompts.unmasked(embeds, pooled)

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        return [token_ids(pipe.tokenizer_2, prompts, max_tokens(pipe, sampling))]

    def conditioning(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, text: EncodedPrompts
    ) -> dict[str, Any]:
        return {
            "guidance": embedded_guidance(pipe, sampling, noisy),
            "txt_ids": noisy.new_zeros(text.length, 3),
            "img_ids": grid_places(1, *patch_grid(pipe, sampling)).to(noisy),
        }


FAMILY = Flux()
