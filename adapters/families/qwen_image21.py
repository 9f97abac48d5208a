"""Qwen-Image 2.1. Unlike Qwen-Image's, its blocks have one set of weights for the prompt and the image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from ..causal_family import CausalFamily
from ..encoded_prompts import EncodedPrompts
from ..family import Licence, Sampling, Variant, option
from ..gate_layers import FeedForward

SLOT = 4  # the image's tokens for each place that it takes in the prompt


class QwenImage21(CausalFamily):
    name = "qwen-image-2.1"
    title = "Qwen-Image 2.1"
    order = 11
    official_base = "Qwen/Qwen-Image-2.1"
    pipelines = ("QwenImage21Pipeline",)
    loader = "QwenImageLoraLoaderMixin"
    denoiser_class = "QwenImage21Transformer2DModel"
    negative_guidance = "true_cfg_scale"
    final_norm = False
    encoder_layers = 1
    text_stream = r"txt_in\.(in|out)_layer"
    entry = r"txt_in\.in_layer"
    text_keys = r"transformer_blocks\.\d+\.attn\.to_k"  # these also process the image's tokens
    feed_forward = FeedForward("txt_in.in_layer", "txt_in.out_layer")
    checkpoint_kinds = ("qwen-image-2.1",)
    licences = (
        Licence(
            bases=r"Qwen/Qwen-Image-2\.1(-Turbo)?",
            id="other",
            name="qwen-research",
            needs_copy=True,
            credit="Built with Qwen",
            terms="Qwen-Image 2.1 is under the Qwen Research License Agreement, which also binds this "
            "adapter: it allows only research and evaluation.",
        ),
    )
    untested = ("Editing, in which the text encoder also sees an image, and text in Chinese",)

    def default_sampling(self, variant: Variant) -> Sampling:
        """A distilled model's index lists its own noise levels, which the pipeline prefers to any steps."""
        levels = variant.pipeline.get("sample_sigmas")
        return {"num_inference_steps": len(levels)} if levels else {}

    def guidance_argument(self, variant: Variant) -> str:
        return "true_cfg_scale"

    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        texts = [pipe.prompt_template_t2i.format(prompt or " ") for prompt in prompts]
        return pipe.processor.tokenizer(texts).input_ids

    def hidden_layers(self, pipe: Any, sampling: Sampling) -> Sequence[int]:
        return [-1]

    def denoiser_tokens(self, pipe: Any, sampling: Sampling, row: torch.Tensor) -> torch.Tensor:
        return row[pipe._drop_idx :]

    def call_arguments(self, sampling: Sampling) -> dict[str, Any]:
        """Without a negative prompt, the pipeline would ignore its guidance."""
        return (
            {"negative_prompt": " ", **sampling} if sampling.get("true_cfg_scale", 1) > 1 else dict(sampling)
        )

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        return super().encode_negative(pipe, self.call_arguments(sampling))

    def generate(
        self, pipe: Any, options: Sampling, text: EncodedPrompts, negative: EncodedPrompts | None
    ) -> Any:
        """The image's positions follow any padding, so there is no more of it than the batch needs."""
        return super().generate(pipe, options, text.with_length(int(text.mask.sum(1).max())), negative)

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        return {"prompt_embeds": text.tokens, "prompt_embeds_mask": text.mask}

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        side, scale = option(pipe, sampling, "output_resolution"), pipe.vae_scale_factor
        grid = ((sampling.get(name) or side) // (2 * scale) * 2 for name in ("height", "width"))
        return pipe.transformer(
            hidden_states=noisy,
            timestep=times,
            encoder_hidden_states=text.tokens,
            encoder_hidden_states_mask=text.mask,
            img_shapes=[[(1, *grid)]] * len(noisy),
            img_mask=pad(torch.zeros_like(text.mask), (0, noisy.shape[1] // SLOT), value=True),
        ).sample[:, -noisy.shape[1] :]

    def prompt_part(
        self, pipe: Any, sampling: Sampling, states: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """After the first step, the prompt's keys and values are cached, and a layer gets only the image."""
        cached = (
            pipe.transformer.config.causal_condition and pipe.current_timestep != pipe.scheduler.timesteps[0]
        )
        return states[:, : 0 if cached else text.length]


FAMILY = QwenImage21()
