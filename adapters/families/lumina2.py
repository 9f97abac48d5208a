"""Lumina-Image 2.0, and its fine-tunes such as NetaYume."""

from typing import Any, ClassVar

import torch

from ..causal_family import CPU_GATE, CausalFamily
from ..encoded_prompts import EncodedPrompts, same_length
from ..family import Sampling, apache, max_tokens, option
from ..gate_layers import FeedForward, OutputNorms, TextBlocks
from ..noising import Noising, backward_flow

EMBEDDER = "time_caption_embed.caption_embedder"
START = " <Prompt Start> "


def _feed_forward(block: str) -> FeedForward:
    return FeedForward(*(f"{block}.feed_forward.linear_{number}" for number in (1, 2, 3)))


class Lumina2(CausalFamily):
    name = "lumina2"
    title = "Lumina 2"
    order = 12
    official_base = "Alpha-VLLM/Lumina-Image-2.0"
    pipelines = ("Lumina2Pipeline", "Lumina2Text2ImgPipeline")
    loader = "Lumina2LoraLoaderMixin"
    denoiser_class = "Lumina2Transformer2DModel"
    encoder_layers = 1
    usual_tokens = 60
    entry = r"time_caption_embed\.caption_embedder\.1"
    text_stream = rf"{entry}|context_refiner\.\d+\.(attn\.to_[kv]|feed_forward\.linear_\d)"
    text_keys = r"layers\.\d+\.attn\.to_k"  # these also process the image's tokens
    feed_forward = _feed_forward("context_refiner.0")
    text_blocks = TextBlocks(
        attention=("context_refiner.1.attn.to_k", "context_refiner.1.attn.to_v"),
        feed_forward=_feed_forward("context_refiner.1"),
        last="context_refiner.1",
        modules=(EMBEDDER, "context_refiner"),
        blank=(16, 2, 2),
        norms=OutputNorms(
            first="context_refiner.0.norm1",
            writers=(
                (f"{EMBEDDER}.1", None),
                ("context_refiner.0.attn.to_out.0", "context_refiner.0.norm2"),
                (feed_forward.second, "context_refiner.0.ffn_norm2"),
            ),
            attention_norm="context_refiner.1.norm1",
        ),
    )
    checkpoint_kinds = ("lumina2",)
    comfy_model = comfy_config = "Lumina2"
    comfy_text = (("gemma2_2b",),)
    comfy_prefix = (
        "You are an assistant designed to generate superior images with the superior degree of image-text "
        f"alignment based on textual prompts or user prompts.{START}"
    )
    comfy_names: ClassVar = {
        EMBEDDER: "cap_embedder",
        **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "attention.qkv"),
        "attn.to_out.0": "attention.out",
        "feed_forward.linear_": "feed_forward.w",
        ".norm1": ".attention_norm1",
        ".norm2": ".attention_norm2",
    }
    comfy_own_keys = True
    recipe: ClassVar = CPU_GATE
    licences = (apache(r"Alpha-VLLM/Lumina-Image-2\.0", "Lumina-Image 2.0"),)
    untested = ("Any other system prompt than the one that it was trained with",)

    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        system = sampling.get("system_prompt")
        prefix = sampling.get("prefix", f"{pipe.system_prompt if system is None else system}{START}")
        texts = [prefix + prompt for prompt in prompts]
        return pipe.tokenizer(texts, max_length=max_tokens(pipe, sampling), truncation=True).input_ids

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        """The negative prompt gets no system prompt."""
        guided = option(pipe, sampling, "guidance_scale") > 1
        return super().encode_negative(pipe, {**sampling, "prefix": ""}) if guided else None

    def generate(
        self, pipe: Any, options: Sampling, text: EncodedPrompts, negative: EncodedPrompts | None
    ) -> Any:
        return super().generate(pipe, options, *same_length(text, negative))

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        return {"prompt_embeds": text.tokens, "prompt_attention_mask": text.mask}

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return backward_flow(pipe.scheduler, levels)

    def conditioning(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, text: EncodedPrompts
    ) -> dict[str, Any]:
        return {"encoder_attention_mask": text.mask}

    def prompt_part(
        self, pipe: Any, sampling: Sampling, states: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Each image follows its own prompt's last token, so only the shortest prompt's length is safe."""
        return states[:, : int(text.mask.sum(1).min())]


FAMILY = Lumina2()
