"""This family covers FLUX.1, both dev and schnell."""

from typing import Any, ClassVar

import torch

from ..encoded_prompts import EncodedPrompts
from ..family import (
    Family,
    Licence,
    Sampling,
    Variant,
    embedded_guidance,
    grid_places,
    option,
    patch_grid,
    token_ids,
)
from ..gate_layers import FIRST_FF_CONTEXT
from ..noising import Noising, flow


class Flux(Family):
    name = "flux"
    title = "FLUX"
    order = 3
    official_base = "black-forest-labs/FLUX.1-dev"
    pipelines = ("FluxPipeline",)
    loader = "FluxLoraLoaderMixin"
    denoiser = "transformer"
    denoiser_class = "FluxTransformer2DModel"
    # The single-stream blocks are left alone: their weights serve the image's tokens as well.
    text_stream = r"context_embedder|transformer_blocks\.\d+\.(attn\.add_[kv]_proj|ff_context\..+)"
    entry = "context_embedder"
    reads_clip = "its pooled vector"
    feed_forward = FIRST_FF_CONTEXT
    # In a single-stream block, the prompt's tokens come first.
    text_keys = r".+\.add_k_proj|single_transformer_blocks\.\d+\.attn\.to_k"
    checkpoint_kinds = ("flux-dev", "flux-schnell")
    packed = True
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
        Licence(
            bases=r"black-forest-labs/FLUX\.1-schnell",
            id="apache-2.0",
            terms="FLUX.1-schnell is under Apache-2.0, and so is this adapter.",
        ),
    )
    untested = ("The other of FLUX.1's dev and schnell, and its Fill, Canny, Depth and Kontext models",)

    def default_sampling(self, variant: Variant) -> Sampling:
        if variant.denoiser.config.guidance_embeds:
            return {}
        return {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256}  # schnell

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        tokens = option(pipe, sampling, "max_sequence_length")
        embeds, pooled, _ = pipe.encode_prompt(prompts, max_sequence_length=tokens)
        return EncodedPrompts.unmasked(embeds, pooled)

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        return [token_ids(pipe.tokenizer_2, prompts, option(pipe, sampling, "max_sequence_length"))]

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        return None if sampling.get("negative_prompt") is None else super().encode_negative(pipe, sampling)

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return flow(pipe.scheduler, levels, 1)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Predict the velocity. `noisy` is packed as [n, patches, channels], in patches of 2 x 2."""
        return pipe.transformer(
            hidden_states=noisy,
            timestep=times,
            guidance=embedded_guidance(pipe, sampling, times),
            encoder_hidden_states=text.tokens,
            pooled_projections=text.pooled,
            txt_ids=noisy.new_zeros(text.length, 3),
            img_ids=grid_places(1, *patch_grid(pipe, sampling)).to(noisy),
        ).sample


FAMILY = Flux()
