"""The first stage of DeepFloyd IF, which draws the text. The later stages only upscale it."""

import inspect
from typing import Any, ClassVar

import torch

from ..encoded_prompts import EncodedPrompts
from ..family import Family, Licence, Sampling, option, token_ids
from ..noising import Noising, diffusion

TOKENS = 77  # fixed in the pipeline


class DeepFloyd(Family):
    name = "deepfloyd"
    title = "DeepFloyd IF"
    order = 4
    official_base = "DeepFloyd/IF-I-XL-v1.0"
    pipelines = ("IFPipeline",)
    loader = "StableDiffusionLoraLoaderMixin"
    denoiser = "unet"
    usual_tokens = 77
    text_stream = r"encoder_hid_proj|add_embedding\.proj|.+\.add_[kv]_proj"
    entry = "encoder_hid_proj"
    # The paper names IF's cross-attention, whose keys and values have layers of their own.
    paper_layers = ("to_q", "add_k_proj", "add_v_proj", "to_out.0")
    undecoded = "pt"
    # The checker does not load with transformers 5, and a picture that it blanked would flatter an adapter.
    left_out = ("safety_checker", "feature_extractor", "watermarker")
    recipe: ClassVar = {"run": {"micro_batch": 2}}  # its pictures are only 64 px wide
    licences = (
        Licence(
            bases="DeepFloyd/IF-I-.*",
            id="deepfloyd-if-license",
            needs_copy=True,
            terms="DeepFloyd IF is under its own licence, which also binds this adapter: it allows "
            "non-commercial research only.",
        ),
    )
    untested = (
        "IF's later stages, which read the prompt again and which the adapter does not change",
        "IF's safety checker, which does not load with transformers 5. The code above leaves it out, so "
        "filter the pictures yourself before you show them to others.",
    )

    def owns(self, pipe: Any) -> bool:
        # Stable Diffusion 1 has the same loader, and the later stages take a second picture's channels.
        return super().owns(pipe) and not hasattr(pipe, "vae") and pipe.unet.config.in_channels == 3

    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> EncodedPrompts:
        # The pipeline's own wrapper switches gradients off, which training the encoder needs.
        embeds, _ = inspect.unwrap(type(pipe).encode_prompt)(
            pipe,
            prompts,
            do_classifier_free_guidance=False,
            clean_caption=option(pipe, sampling, "clean_caption"),
        )
        return EncodedPrompts.unmasked(embeds)

    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        cleaned = pipe._text_preprocessing(prompts, clean_caption=option(pipe, sampling, "clean_caption"))
        return [token_ids(pipe.tokenizer, cleaned, TOKENS)]

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return diffusion(pipe.scheduler, levels)

    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts
    ) -> torch.Tensor:
        """Predict the noise and then its variance, which together have twice the channels of `noisy`."""
        return pipe.unet(noisy, times, encoder_hidden_states=text.tokens).sample


FAMILY = DeepFloyd()
