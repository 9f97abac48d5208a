"""Krea 2: Raw, and the distilled Turbo."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ..causal_family import CPU_GATE, CausalFamily
from ..encoded_prompts import EncodedPrompts, same_length
from ..family import Licence, Sampling, Variant, max_tokens, option, patch_grid
from ..gate_layers import FeedForward, TextBlocks

FIRST, SECOND = "text_fusion.refiner_blocks.0", "text_fusion.refiner_blocks.1"

FUSED_TOGETHER = 256  # tokens, which limits the memory that their layers' activations take


def _feed_forward(block: str) -> FeedForward:
    return FeedForward(*(f"{block}.ff.{name}" for name in ("gate", "down", "up")))


class Krea2(CausalFamily):
    name = "krea2"
    title = "Krea 2"
    order = 10
    official_base = "krea/Krea-2-Turbo"
    pipelines = ("Krea2Pipeline",)
    loader = "Krea2LoraLoaderMixin"
    denoiser_class = "Krea2Transformer2DModel"
    encoder_layers = 1
    entry_inputs = 12
    text_stream = r"text_fusion\.refiner_blocks\.\d+\.(attn\.to_[kv]|ff\..+)|txt_in\.linear_\d"
    entry = r"text_fusion\.layerwise_blocks\.0\.attn\.to_q"
    text_keys = r"transformer_blocks\.\d+\.attn\.to_k"  # these also process the image's tokens
    feed_forward = _feed_forward(FIRST)
    text_blocks = TextBlocks(
        attention=(f"{SECOND}.attn.to_k", f"{SECOND}.attn.to_v"),
        feed_forward=_feed_forward(SECOND),
        last=SECOND,
        modules=("text_fusion",),
        blank=(16, 1, 2, 2),
    )
    checkpoint_kinds = ("krea2",)
    comfy_model = "Krea2"
    comfy_text = (("qwen3vl_4b",),)
    comfy_skipped = 34
    comfy_names: ClassVar = {"text_fusion": "txtfusion"}
    recipe: ClassVar = CPU_GATE
    licences = (
        Licence(
            bases=r"krea/Krea-2-(Raw|Turbo)",
            id="other",
            name="krea-2-community-license",
            needs_copy=True,
            name_start="Krea",
            credit="Krea 2 is licensed under the Krea 2 Community License Agreement. For more information, "
            "visit https://krea.ai/krea-2-licensing.",
            terms="Krea 2 is under the Krea 2 Community License Agreement, which also binds this adapter: it "
            "allows commercial use only below US$1 million of yearly revenue, and requires content filters.",
        ),
    )
    untested = ("Whichever of Krea 2 Raw and Turbo is not the base, and reference images",)

    def default_sampling(self, variant: Variant) -> Sampling:
        distilled = variant.pipeline.get("is_distilled") or "turbo" in variant.names
        return {"num_inference_steps": 8, "guidance_scale": 0.0} if distilled else {}

    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        start, ending = pipe.prompt_template_encode_start_idx, pipe.prompt_template_encode_num_suffix_tokens
        texts = [pipe.prompt_template_encode_prefix + prompt for prompt in prompts]
        rows = pipe.tokenizer(texts, max_length=max_tokens(pipe, sampling) + start - ending, truncation=True)
        suffix = pipe.tokenizer(pipe.prompt_template_encode_suffix).input_ids
        return [row + suffix for row in rows.input_ids]

    def hidden_layers(self, pipe: Any, sampling: Sampling) -> Sequence[int]:
        return pipe.text_encoder_select_layers

    def denoiser_tokens(self, pipe: Any, sampling: Sampling, row: torch.Tensor) -> torch.Tensor:
        return row[pipe.prompt_template_encode_start_idx :]

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        return super().encode_negative(pipe, sampling) if option(pipe, sampling, "guidance_scale") else None

    def generate(
        self, pipe: Any, options: Sampling, text: EncodedPrompts, negative: EncodedPrompts | None
    ) -> Any:
        text, negative = same_length(text, negative)
        return super().generate(pipe, options, _by_layer(pipe, text), negative and _by_layer(pipe, negative))

    def prompt_arguments(self, text: EncodedPrompts) -> dict[str, Any]:
        return {"prompt_embeds": text.tokens, "prompt_embeds_mask": text.mask}

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        places = pipe.prepare_position_ids(text.length, *patch_grid(pipe, sampling), noisy.device)
        return pipe.transformer(noisy, _by_layer(pipe, text).tokens, times, places, text.mask).sample

    def predict_text(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Fuse the layers of equal tokens only once, as that costs half as much as the text encoder."""
        fusion, (distinct, places) = pipe.transformer.text_fusion, text.distinct()
        fused = []
        for states in distinct.unflatten(1, (fusion.projector.in_features, -1)).split(FUSED_TOGETHER):
            for block in fusion.layerwise_blocks:
                states = block(states)
            fused.append(fusion.projector(states.mT)[..., 0])
        states = torch.cat(fused)[places]
        for block in fusion.refiner_blocks:
            states = block(states, attention_mask=text.mask[:, None, None])
        return states


def _by_layer(pipe: Any, text: EncodedPrompts) -> EncodedPrompts:
    """Return the prompts with tokens [n, length, layers, width], as the denoiser takes them."""
    return EncodedPrompts(text.tokens.unflatten(2, (pipe.transformer.config.num_text_layers, -1)), text.mask)


FAMILY = Krea2()
