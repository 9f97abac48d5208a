"""FLUX.2: dev, whose text encoder is Mistral, and klein, whose text encoder is Qwen3."""

from typing import Any, ClassVar

import torch

from ..encoded_prompts import EncodedPrompts
from ..family import (
    NO_TOKEN,
    Licence,
    MMDiT,
    Sampling,
    Variant,
    apache,
    embedded_guidance,
    grid_places,
    max_tokens,
    option,
    patch_grid,
)
from ..gate_layers import FeedForward

IN = "transformer_blocks.0.ff_context.linear_in"


class Flux2(MMDiT):
    name = "flux2"
    title = "FLUX.2"
    order = 7
    official_base = "black-forest-labs/FLUX.2-klein-4B"
    pipelines = ("Flux2Pipeline", "Flux2KleinPipeline")
    loader = "Flux2LoraLoaderMixin"
    denoiser_class = "Flux2Transformer2DModel"
    causal = True
    rewrites_prompts = True
    encoder_layers = 3
    feed_forward = FeedForward(IN, "transformer_blocks.0.ff_context.linear_out", values=IN)
    checkpoint_kinds = ("flux-2-dev",)
    comfy_model = "Flux2"
    comfy_text = (("mistral3_24b", "qwen3_4b", "qwen3_8b"),)
    comfy_left_padding = 512
    negative_guidance = None
    # Each prompt takes 8 to 16 MB of the cache.
    recipe: ClassVar = {"refine": {"offensive_prompts": 700, "keep_prompts": 1300}}
    licences = (
        Licence(
            bases=r"black-forest-labs/FLUX\.2-(dev|klein(-base)?-9B)",
            id="other",
            name="flux-non-commercial-license",
            needs_copy=True,
            terms="FLUX.2-dev and klein 9B are under the FLUX Non-Commercial License, which also binds this "
            "adapter: it allows no commercial or production use. Your rights come from Black Forest Labs.",
        ),
        apache(r"black-forest-labs/FLUX\.2-klein(-base)?-4B", "FLUX.2 klein 4B"),
    )
    untested = ("The distilled or undistilled version of this base, reference images, and prompt upsampling",)

    def default_sampling(self, variant: Variant) -> Sampling:
        distilled = variant.pipeline.get("is_distilled")
        return {"num_inference_steps": 4, "guidance_scale": 1.0} if distilled else {}

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        options = {
            name: option(pipe, sampling, name) for name in ("max_sequence_length", "text_encoder_out_layers")
        }
        return EncodedPrompts.unmasked(pipe.encode_prompt(prompts, **options)[0])

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        if hasattr(pipe, "system_message"):
            from diffusers.pipelines.flux2.pipeline_flux2 import format_input

            chats, options = format_input(prompts, pipe.system_message), {}
        else:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            options = {"add_generation_prompt": True, "enable_thinking": False}
        found = pipe.tokenizer.apply_chat_template(
            chats,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            padding="max_length",
            truncation=True,
            max_length=max_tokens(pipe, sampling),
            **options,
        )
        return [found["input_ids"].where(found["attention_mask"].bool(), NO_TOKEN)]

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        """Only an undistilled klein uses a negative prompt, which is always the empty one."""
        return None if pipe.config.get("is_distilled", True) else self.encode(pipe, sampling, [""])

    def conditioning(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, text: EncodedPrompts
    ) -> dict[str, Any]:
        return {
            "guidance": embedded_guidance(pipe, sampling, noisy),
            "txt_ids": grid_places(1, 1, 1, text.length).to(noisy.device),
            "img_ids": grid_places(1, *patch_grid(pipe, sampling), 1).to(noisy.device),
        }


FAMILY = Flux2()
