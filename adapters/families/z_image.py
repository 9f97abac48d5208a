"""Z-Image, Z-Image-Turbo and the `mini-llm` miniature."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from ..causal_family import CPU_GATE, CausalFamily
from ..encoded_prompts import EncodedPrompts
from ..family import Sampling, Variant, apache, max_tokens, option, patch_grid
from ..gate_layers import FeedForward, OutputNorms, TextBlocks
from ..noising import Noising, backward_flow

MULTIPLE = 32  # the denoiser pads the image's tokens and the prompt's to a multiple of this


def _feed_forward(block: str) -> FeedForward:
    return FeedForward(*(f"{block}.feed_forward.{name}" for name in ("w1", "w2", "w3")))


class ZImage(CausalFamily):
    name = "z-image"
    title = "Z-Image"
    order = 5
    official_base = "Tongyi-MAI/Z-Image-Turbo"
    pipelines = ("ZImagePipeline",)
    loader = "ZImageLoraLoaderMixin"
    text_stream = r"cap_embedder\.1|context_refiner\.\d+\.(attention\.to_[kv]|feed_forward\.w\d)"
    entry = r"cap_embedder\.1"
    text_keys = r"layers\.\d+\.attention\.to_k"  # these also process the image's tokens
    encoder_layers = 1
    picture_first = True
    feed_forward = _feed_forward("context_refiner.0")
    text_blocks = TextBlocks(
        attention=("context_refiner.1.attention.to_k", "context_refiner.1.attention.to_v"),
        feed_forward=_feed_forward("context_refiner.1"),
        last="context_refiner.1",
        modules=("cap_embedder", "cap_pad_token", "context_refiner"),
        blank=(16, 2, 2),
        multiple=MULTIPLE,
        norms=OutputNorms(
            first="context_refiner.0.attention_norm1",
            writers=(
                ("cap_embedder.1", None),
                ("context_refiner.0.attention.to_out.0", "context_refiner.0.attention_norm2"),
                (feed_forward.second, "context_refiner.0.ffn_norm2"),
            ),
            attention_norm="context_refiner.1.attention_norm1",
        ),
    )
    checkpoint_kinds = ("z-image-turbo",)
    comfy_model = "Lumina2"
    comfy_config = "ZImage"
    comfy_text = (("qwen3_4b",),)
    recipe: ClassVar = CPU_GATE
    licences = (apache(r"Tongyi-MAI/Z-Image(-Turbo)?", "Z-Image"),)
    untested = ("Whichever of Z-Image and Z-Image-Turbo is not the base, ControlNets, and text in Chinese",)

    def default_sampling(self, variant: Variant) -> Sampling:
        # The two models have the same configuration, so only a name tells them apart.
        return {"num_inference_steps": 8, "guidance_scale": 0.0} if "turbo" in variant.names else {}

    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        chats = pipe.tokenizer.apply_chat_template(
            [[{"role": "user", "content": prompt}] for prompt in prompts],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=True,
        )
        return pipe.tokenizer(chats, max_length=max_tokens(pipe, sampling), truncation=True).input_ids

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        return super().encode_negative(pipe, sampling) if option(pipe, sampling, "guidance_scale") else None

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        return {"prompt_embeds": text.rows()}

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return backward_flow(pipe.scheduler, levels)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Predict the velocity toward the image. The denoiser takes a list of videos, here of one frame."""
        return torch.stack(pipe.transformer(list(noisy[:, :, None]), times, text.rows()).sample)[:, :, 0]

    def denoiser_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        return torch.stack(args[0])[:, :, 0], args[1]

    def prompt_part(
        self, pipe: Any, sampling: Sampling, states: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Here the negative prompts come last in the batch, and the image's tokens come first."""
        rows, columns = patch_grid(pipe, sampling)
        return states[: len(text.tokens), rows * columns + -(rows * columns) % MULTIPLE :]


FAMILY = ZImage()
