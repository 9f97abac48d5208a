"""Stable Diffusion 3 and 3.5, and the `mini` miniature."""

from typing import Any, ClassVar

import torch

from ..encoded_prompts import EncodedPrompts
from ..family import Licence, MMDiT, Sampling, Variant, max_tokens, token_ids
from ..noising import Noising, flow


class SD3(MMDiT):
    name = "sd3"
    title = "SD3"
    order = 1
    official_base = "stabilityai/stable-diffusion-3-medium-diffusers"
    pipelines = ("StableDiffusion3Pipeline",)
    loader = "SD3LoraLoaderMixin"
    usual_tokens = 256
    reads_clip = "its tokens and its pooled vector"
    checkpoint_kinds = ("sd3", "sd35_medium", "sd35_large")
    comfy_model = "SD3"
    comfy_text = (("clip_l", "clip_g"), ("t5xxl",))
    comfy_padding = 77
    # The paper's code names this layer, for SD3 medium.
    recipe: ClassVar = {"paper": {"layers": ["transformer_blocks.10.attn"], "layers_of": 24}}
    licences = (
        Licence(
            bases="stabilityai/stable-diffusion-3-medium-diffusers",
            id="other",
            name="stabilityai-nc-research-community",
            needs_copy=True,
            terms="This SD3 Medium repository is under the Stability AI Non-Commercial Research Community "
            "License, which also binds this adapter: it allows no commercial use.",
        ),
        Licence(
            bases="stabilityai/stable-diffusion-3.*",
            id="other",
            name="stabilityai-ai-community",
            credit="Powered by Stability AI",
            needs_copy=True,
            terms="SD3 and 3.5 are under the Stability AI Community License, which also binds this adapter. "
            "Commercial use needs registration, and a yearly revenue under one million US dollars.",
        ),
    )
    untested = ("SD3 with its T5 encoder left out, or with other encoders than the base's",)

    def default_sampling(self, variant: Variant) -> Sampling:
        return {"num_inference_steps": 4, "guidance_scale": 0.0} if "turbo" in variant.names else {}

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        embeds, _, pooled, _ = pipe.encode_prompt(
            prompts,
            None,
            None,
            do_classifier_free_guidance=False,
            clip_skip=sampling.get("clip_skip"),
            max_sequence_length=max_tokens(pipe, sampling),
        )
        return EncodedPrompts.unmasked(embeds, pooled)

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        clip, tokens = token_ids(pipe.tokenizer, prompts), max_tokens(pipe, sampling)
        if pipe.text_encoder_3 is None:  # the pipeline puts zeros in its place
            return [clip, clip.new_zeros(len(prompts), tokens)]
        return [clip, token_ids(pipe.tokenizer_3, prompts, tokens)]

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return flow(pipe.scheduler, levels, pipe.scheduler.config.num_train_timesteps)


FAMILY = SD3()
