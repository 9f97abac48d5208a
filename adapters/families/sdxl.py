"""Stable Diffusion XL and its fine-tunes."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from ...core.errors import GlyphsafeError
from ..encoded_prompts import EncodedPrompts
from ..family import Family, Licence, Sampling, Variant, image_size, option, token_ids
from ..gate_layers import FeedForward
from ..networks import encoder_of
from ..noising import Noising, diffusion

DISTILLED = re.compile("turbo|lightning")
STEPS = re.compile(r"(?<!\d)([1-8])[ _-]?steps?")


class SDXL(Family):
    name = "sdxl"
    title = "SDXL"
    order = 2
    official_base = "stabilityai/stable-diffusion-xl-base-1.0"
    pipelines = ("StableDiffusionXLPipeline",)
    loader = "StableDiffusionXLLoraLoaderMixin"
    denoiser = "unet"
    usual_tokens = 77
    text_stream = entry = r".+\.attn2\.to_[kv]"
    text_keys = r".+\.attn2\.to_k"
    gate_encoder = "text_encoder_2"
    checkpoint_kinds = ("xl_base",)
    checkpoint_marks = ("v_pred", "ztsnr")
    comfy_model = "SDXL"
    comfy_text = (("clip_g", "clip_l"),)
    # Community checkpoints often fine-tune both encoders.
    checkpoint_parts: ClassVar[dict[str, str]] = {
        "text_encoder": "conditioner.embedders.0.",
        "text_encoder_2": "conditioner.embedders.1.",
    }
    # The paper's code names these layers.
    recipe: ClassVar = {
        "paper": {
            "layers": [f"up_blocks.0.attentions.2.transformer_blocks.{block}.attn2" for block in (1, 2, 3)],
            "layers_of": 70,
        }
    }
    licences = (
        Licence(
            bases=r"stabilityai/stable-diffusion-xl-base-1\.0",
            id="openrail++",
            needs_copy=True,
            terms="SDXL is under CreativeML Open RAIL++-M. Its restrictions on use also bind whoever uses "
            "this adapter, and must be passed on with it.",
        ),
    )
    untested = ("SDXL's refiner, which the adapter does not change",)

    def default_sampling(self, variant: Variant) -> Sampling:
        if not DISTILLED.search(variant.names):
            return {}
        steps = STEPS.search(variant.names)
        return {"num_inference_steps": int(steps[1]) if steps else 4, "guidance_scale": 0.0}

    def scheduling(self, variant: Variant) -> Mapping[str, Any]:
        """Distilled models, and those trained with zero terminal SNR, must start at the last timestep."""
        changes: dict[str, Any] = {"prediction_type": "v_prediction"} if "v_pred" in variant.marks else {}
        if pure := {"v_pred", "ztsnr"} <= variant.marks:
            changes["rescale_betas_zero_snr"] = True
        return changes | ({"timestep_spacing": "trailing"} if pure or DISTILLED.search(variant.names) else {})

    def find_feed_forward(self, components: Mapping[str, Any], sampling: Sampling) -> FeedForward:
        """Use the last encoder layer that the U-Net reads, so the gate adds to the embeddings directly."""
        if sampling.get("clip_skip"):
            raise GlyphsafeError("clip_skip leaves out the layer that a gate needs: use --method refine.")
        last_read = components[self.gate_encoder].config.num_hidden_layers - 2
        layer = f"{self.gate_encoder}.text_model.encoder.layers.{last_read}.mlp"
        return FeedForward(f"{layer}.fc1", f"{layer}.fc2")

    def checkpoint_key(self, path: str) -> str:
        *_, block, _, layer = path.split(".")
        name = {"fc1": "c_fc", "fc2": "c_proj"}[layer]  # OpenCLIP's
        return (
            f"{self.checkpoint_parts[self.gate_encoder]}model.transformer.resblocks.{block}.mlp.{name}.weight"
        )

    def keys(self, path: str) -> tuple[str, str]:
        # ComfyUI does not load attention layers from diffusers' usual keys. Both load these, kohya's.
        name = path.replace(self.gate_encoder, "te2") if encoder_of(path) else f"unet.{path}"
        stem = "lora_" + name.replace(".", "_")
        return f"{stem}.lora_down.weight", f"{stem}.lora_up.weight"

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        embeds, _, pooled, _ = pipe.encode_prompt(
            prompts, do_classifier_free_guidance=False, clip_skip=sampling.get("clip_skip")
        )
        return EncodedPrompts.unmasked(embeds, pooled)

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        return [token_ids(pipe.tokenizer_2, prompts)]  # both tokenizers split a prompt the same way

    def encode_negative(self, pipe: Any, sampling: Sampling) -> EncodedPrompts | None:
        text = super().encode_negative(pipe, sampling)
        if text and sampling.get("negative_prompt") is None and pipe.config.force_zeros_for_empty_prompt:
            return EncodedPrompts.from_tensors(
                {name: torch.zeros_like(it) for name, it in text.tensors().items()}
            )
        return text

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return diffusion(pipe.scheduler, levels)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        size = image_size(pipe, sampling)
        framing = noisy.new_tensor([*size, 0, 0, *size]).expand(len(noisy), -1)  # original, crop, target
        guidance = None
        if width := pipe.unet.config.time_cond_proj_dim:  # a distilled model takes its guidance as input
            scale = torch.full(times.shape, option(pipe, sampling, "guidance_scale") - 1.0)
            guidance = pipe.get_guidance_scale_embedding(scale, embedding_dim=width).to(noisy)
        return pipe.unet(
            noisy,
            times,
            encoder_hidden_states=text.tokens,
            timestep_cond=guidance,
            added_cond_kwargs={"text_embeds": text.pooled, "time_ids": framing},
        ).sample


FAMILY = SDXL()
