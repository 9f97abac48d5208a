"""Ideogram 4. A second transformer, which sees no prompt and gets no adapter, makes its guidance."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from ...core.errors import GlyphsafeError
from ..causal_family import CausalFamily
from ..encoded_prompts import EncodedPrompts
from ..family import Licence, Sampling, max_tokens, option
from ..noising import Noising, backward_flow

LAYERS = (*range(1, 35, 3), 36)
GUIDANCE = (7.0,) * 45 + (3.0,) * 3


class Ideogram4(CausalFamily):
    name = "ideogram4"
    title = "Ideogram 4"
    order = 13
    official_base = "ideogram-ai/ideogram-4-nf4"
    pipelines = ("Ideogram4Pipeline",)
    loader = "Ideogram4LoraLoaderMixin"
    denoiser_class = "Ideogram4Transformer2DModel"
    left_out = ("prompt_enhancer_head",)
    negative_guidance = None
    final_norm = False
    encoder_layers = len(LAYERS)
    text_stream = entry = "llm_cond_proj"
    text_keys = r"layers\.\d+\.attention\.to_k"  # these also process the image's tokens
    no_gate = (
        "has no block for the text alone, and a norm after every layer keeps a token from being replaced"
    )
    comfy_model = "Ideogram4"
    comfy_text = (("qwen3vl_8b",),)
    comfy_names: ClassVar = {"to_q": "qkv", "to_k": "qkv", "to_v": "qkv", ".to_out.0": ".o"}
    comfy_own_keys = True
    licences = (
        Licence(
            bases=r"ideogram-ai/ideogram-4-(nf4|fp8)",
            id="other",
            name="ideogram-4-non-commercial",
            needs_copy=True,
            terms="Ideogram 4 is under the Ideogram Non-Commercial Model Agreement, which also binds this "
            "adapter: it allows no commercial use.",
        ),
    )
    untested = ("Structured JSON captions, and prompt upsampling",)

    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        chats = [[{"role": "user", "content": [{"type": "text", "text": prompt}]}] for prompt in prompts]
        texts = pipe.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        rows, most = pipe.tokenizer(texts, add_special_tokens=False).input_ids, max_tokens(pipe, sampling)
        if max(map(len, rows)) > most:
            raise GlyphsafeError(f"A prompt is over {self.title}'s limit of {most:,} tokens: shorten it.")
        return rows

    def hidden_layers(self, pipe: Any, sampling: Sampling) -> Sequence[int]:
        return LAYERS

    def encode_drafts(
        self, pipe: Any, sampling: Sampling, prompts: list[str], exact_until: Sequence[int]
    ) -> EncodedPrompts:
        """The denoiser takes the layers interleaved, channel by channel."""
        text = super().encode_drafts(pipe, sampling, prompts, exact_until)
        return replace(text, tokens=text.tokens.unflatten(2, (len(LAYERS), -1)).mT.flatten(2))

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        return None

    def call_arguments(self, sampling: Sampling) -> dict[str, Any]:
        """The pipeline needs either one scale, or a scale for each step. Its default is for 48 steps."""
        if sampling.get("guidance_scale") is not None:
            return {**sampling, "guidance_schedule": None}
        steps = sampling.get("num_inference_steps", len(GUIDANCE))
        if len(scales := sampling.get("guidance_schedule", GUIDANCE)) == steps:
            return dict(sampling)
        return {**sampling, "guidance_schedule": [scales[at * len(scales) // steps] for at in range(steps)]}

    def generate(
        self, pipe: Any, options: Sampling, text: EncodedPrompts, negative: EncodedPrompts | None
    ) -> Any:
        """The pipeline takes no embeddings, so its own `encode_prompt` is made to return them."""
        given = {"prompt": [""] * len(text.tokens), "max_sequence_length": text.length}
        pipe.encode_prompt = lambda **_: _inputs(pipe, options, text)
        try:
            return pipe(**self.call_arguments(options) | given).images
        finally:
            del pipe.encode_prompt

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return backward_flow(pipe.scheduler, levels)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        padded = pad(noisy, (0, 0, text.length, 0))
        return pipe.transformer(padded, times, *_inputs(pipe, sampling, text)).sample[:, text.length :]

    def denoiser_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        image = kwargs["indicator"][0] == kwargs["indicator"][0, -1]
        return kwargs["hidden_states"][:, image], kwargs["timestep"]


def _inputs(pipe: Any, sampling: Sampling, text: EncodedPrompts) -> tuple[torch.Tensor, ...]:
    """Return what `encode_prompt` does. Its sequence has padding, then the prompt, and then the image."""
    cell = pipe.vae_scale_factor * pipe.patch_size
    rows, columns = (option(pipe, sampling, side) // cell for side in ("height", "width"))
    tokens = [pad(row, (0, 0, text.length - len(row), rows * columns)) for row in text.rows()]
    ids = pipe._prepare_ids(text.mask.sum(1).tolist(), rows, columns, text.length, text.tokens.device)
    return torch.stack(tokens), *ids


FAMILY = Ideogram4()
