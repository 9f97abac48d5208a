"""ERNIE-Image and ERNIE-Image-Turbo."""

from typing import Any

import torch

from ..causal_family import CausalFamily
from ..encoded_prompts import EncodedPrompts
from ..family import Sampling, Variant, apache, option
from ..gate_layers import FeedForward
from ..noising import Noising, flow


class ErnieImage(CausalFamily):
    name = "ernie-image"
    title = "ERNIE-Image"
    order = 14
    official_base = "baidu/ERNIE-Image-Turbo"
    pipelines = ("ErnieImagePipeline",)
    loader = "ErnieImageLoraLoaderMixin"
    denoiser_class = "ErnieImageTransformer2DModel"
    left_out = ("pe", "pe_tokenizer")
    rewrites_prompts = True
    encoder_layers = 1
    text_stream = entry = "text_proj"
    text_keys = r"layers\.\d+\.self_attention\.to_k"  # these also process the image's tokens
    picture_first = True
    sequence_first = r"layers\.\d+\.mlp\..+"
    # The image's tokens pass through this too.
    feed_forward = FeedForward(*(f"layers.0.mlp.{name}" for name in ("gate_proj", "linear_fc2", "up_proj")))
    activation = "gelu"
    comfy_model = "ErnieImage"
    comfy_text = (("ministral3_3b",),)
    licences = (apache(r"baidu/ERNIE-Image(-Turbo)?", "ERNIE-Image"),)
    untested = ("Whichever of ERNIE-Image and its Turbo is not the base, and the prompt enhancer",)

    def default_sampling(self, variant: Variant) -> Sampling:
        return {"num_inference_steps": 8, "guidance_scale": 1.0} if "turbo" in variant.names else {}

    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        rows = pipe.tokenizer(prompts, truncation=True).input_ids
        return [row or [pipe.tokenizer.bos_token_id or 0] for row in rows]

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        return (
            super().encode_negative(pipe, sampling) if option(pipe, sampling, "guidance_scale") > 1 else None
        )

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        return {"prompt_embeds": text.rows()}

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return flow(pipe.scheduler, levels, 1000)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        return pipe.transformer(noisy, times, text.tokens, text.mask.sum(1)).sample

    def prompt_part(
        self, pipe: Any, sampling: Sampling, states: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        rows, columns = (option(pipe, sampling, it) // pipe.vae_scale_factor for it in ("height", "width"))
        return states[-len(text.tokens) :, rows * columns :]


FAMILY = ErnieImage()
