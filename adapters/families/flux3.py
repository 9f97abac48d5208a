"""FLUX.3's image models. diffusers has them only as modular pipelines."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.functional import pad, silu

from ...core.errors import GlyphsafeError
from ..causal import padding_token
from ..causal_family import CPU_GATE, CausalFamily
from ..encoded_prompts import EncodedPrompts
from ..family import Licence, Sampling, Variant, grid_places, max_tokens, option, patch_grid
from ..gate_layers import FeedForward, TextBlocks
from ..modular import run_without

MULTIPLE = 80  # the pipeline pads a prompt to a multiple of this, and the denoiser attends to that padding
IMAGE_ROPE_SCALE = 0.5


def _feed_forward(block: str) -> FeedForward:
    return FeedForward(f"{block}.ff.linear_in", f"{block}.ff.linear_out", f"{block}.ff.linear_in")


class Flux3(CausalFamily):
    name = "flux3"
    title = "FLUX.3"
    order = 9
    official_base = "black-forest-labs/flux-3-image-klein"
    pipelines = ("Flux3ModularPipeline", "Flux3DistilledModularPipeline")
    loader = "Flux3LoraLoaderMixin"
    denoiser_class = "Flux3Transformer2DModel"
    left_out = ("prompt_upsampler", "prompt_upsampler_processor")
    rewrites_prompts = True
    usual_tokens = MULTIPLE
    text_stream = r"context_embedder|txt_mode_blocks\.\d+\.(attn\.to_[kv]|ff\..+)"
    entry = "context_embedder"
    text_keys = r"single_transformer_blocks\.\d+\.attn\.to_k"  # these also process the image's tokens
    feed_forward = _feed_forward("txt_mode_blocks.0")
    # A block's attention and its feed-forward layer run side by side, so the gate needs three blocks.
    text_blocks = TextBlocks(
        attention=("txt_mode_blocks.1.attn.to_k", "txt_mode_blocks.1.attn.to_v"),
        feed_forward=_feed_forward("txt_mode_blocks.2"),
        last="txt_mode_blocks.2",
        modules=(
            *("timestep_embedder", "target_timestep_embedder", "early_stream_modulations.txt"),
            *("context_embedder", "txt_mode_blocks.0", "txt_mode_blocks.1", "txt_mode_blocks.2"),
        ),
        blank=(1, 128),
        classifier_input="txt_mode_blocks.0.attn.to_q",
    )
    checkpoint_kinds = ("flux-3-image", "flux-3-image-distilled")
    recipe: ClassVar = CPU_GATE
    licences = (
        Licence(
            bases=r"black-forest-labs/flux-3-image-klein(-base)?",
            id="other",
            name="flux-kommunity-license",
            needs_copy=True,
            terms="FLUX.3 klein is under the FLUX Kommunity License, which also binds this adapter: it "
            "limits commercial use, and requires content filters. Your rights come from Black Forest Labs.",
        ),
    )
    untested = (
        "The distilled or undistilled version of this base, reference images, and the prompt upsampler",
    )

    def default_sampling(self, variant: Variant) -> Sampling:
        return {} if variant.denoiser.config.flow_map else {"guidance_scale": 3.5}  # as its guider has it

    def guidance_argument(self, variant: Variant) -> str:
        if variant.denoiser.config.flow_map:
            raise GlyphsafeError("A distilled FLUX.3 has no guidance: leave out --guidance.")
        return "guidance_scale"

    def takes_negative(self, denoiser: Any) -> bool:
        return not denoiser.config.flow_map

    def prompt_ids(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[list[int]]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = pipe.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        tokenizer = pipe.tokenizer.tokenizer  # the pipeline's `tokenizer` is a processor
        rows = tokenizer(texts, max_length=max_tokens(pipe, sampling), truncation=True).input_ids
        return [[*row, padding_token(tokenizer.pad_token_id)] for row in rows]

    def hidden_layers(self, pipe: Any, sampling: Sampling) -> Sequence[int]:
        return option(pipe, sampling, "text_encoder_out_layers")

    def denoiser_tokens(self, pipe: Any, sampling: Sampling, row: torch.Tensor) -> torch.Tensor:
        real = len(row) - 1
        return row[torch.arange(min(real + -real % MULTIPLE, max_tokens(pipe, sampling))).clamp(max=real)]

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        return super().encode_negative(pipe, sampling) if pipe.requires_unconditional_embeds else None

    def generate(
        self, pipe: Any, options: Sampling, text: EncodedPrompts, negative: EncodedPrompts | None
    ) -> Any:
        prompts = {"prompt_embeds": text.tokens} | (
            {"negative_prompt_embeds": negative.tokens} if negative else {}
        )
        decoded = options["output_type"] != self.undecoded
        skipped = "prompt_upsampler", "text_encoder", *(() if decoded else ("decode",))
        with _hiding_zeros(pipe.transformer):
            return run_without(pipe, skipped, {**options, **prompts}, "images" if decoded else "latents")

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """The denoiser takes no mask, so prompts of different lengths go one by one."""
        if not text.mask.all():
            rows = zip(noisy.split(1), times.split(1), text.rows(), strict=True)
            return torch.cat(
                [self.predict(pipe, sampling, x, t, EncodedPrompts.unmasked(row[None])) for x, t, row in rows]
            )
        return pipe.transformer(
            hidden_states=noisy,
            encoder_hidden_states=text.tokens,
            timestep=times,
            target_timestep=_next_times(pipe, sampling, times) if pipe.transformer.config.flow_map else None,
            txt_ids=grid_places(1, 1, 1, text.length).to(noisy.device),
            img_ids=IMAGE_ROPE_SCALE * grid_places(1, *patch_grid(pipe, sampling), 1).to(noisy.device),
        ).sample

    def predict_text(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Embed equal tokens only once. Here `times` are those that a distilled model jumps to."""
        model, (distinct, places) = pipe.transformer, text.distinct()
        scaled = 1000 * times.to(distinct.dtype)
        time = model.timestep_embedder(model.time_proj(0 * scaled).to(distinct.dtype))
        if model.config.flow_map:
            time = time + model.target_timestep_embedder(model.time_proj(scaled).to(distinct.dtype))
        modulation = model.early_stream_modulations["txt"](silu(time))[:, None]
        rotary = model.pos_embed(grid_places(1, 1, 1, text.length).to(distinct.device))
        states = model.context_embedder(distinct)[places]
        with _masked(model.txt_mode_blocks, [text.mask]):
            for block in model.txt_mode_blocks:
                states = block(states, modulation, rotary)
        return states

    def text_follows_time(self, denoiser: Any) -> bool:
        return denoiser.config.flow_map


def _next_times(pipe: Any, sampling: Sampling, times: torch.Tensor) -> torch.Tensor:
    """Return the time [n] of the sampling step that follows the nearest one to each of `times`."""
    scheduler, steps = copy.copy(pipe.scheduler), option(pipe, sampling, "num_inference_steps")
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), device=times.device)
    schedule = scheduler.timesteps / 1000
    return pad(schedule, (0, 1))[(schedule - times[:, None]).abs().argmin(1) + 1].to(times)


@contextmanager
def _hiding_zeros(model: Any) -> Iterator[None]:
    """The stock pipeline takes one prompt. In a batch, hide the zeros that lengthen the shorter ones."""
    masks: list[torch.Tensor] = []

    def note(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        masks[:] = [inputs["encoder_hidden_states"].any(2)]

    blocks = *model.txt_mode_blocks, *model.single_transformer_blocks
    with model.register_forward_pre_hook(note, with_kwargs=True), _masked(blocks, masks):
        yield


@contextmanager
def _masked(blocks: Sequence[Any], masks: list[torch.Tensor]) -> Iterator[None]:
    """Give the blocks' attention the prompts' mask [n, length], which is the one item of `masks`."""

    def add_mask(_: Any, args: Any, inputs: dict[str, Any]) -> Any:
        mask = pad(masks[0], (0, inputs["hidden_states"].shape[1] - masks[0].shape[1]), value=True)
        return None if mask.all() else (args, inputs | {"attention_mask": mask[:, None, None]})

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.attn.register_forward_pre_hook(add_mask, with_kwargs=True))
        yield


FAMILY = Flux3()
