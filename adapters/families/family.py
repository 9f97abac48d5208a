"""What glyphsafe needs to know about a model family."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from .noising import Noising, diffusion

# Encoded prompts, keyed by the names under which the family's pipeline accepts them.
Conditioning = dict[str, torch.Tensor]
# Keyword arguments for calling a pipeline: size, steps, guidance and the like.
Sampling = Mapping[str, Any]


class Family(ABC):
    name: str  # as in an adapter's header
    title: str  # as in messages
    pipeline: str  # diffusers' class
    loader: str  # the class that every diffusers pipeline of the family loads LoRAs with
    denoiser: str  # the pipeline's component
    text_stream: str  # a pattern for the paths of the layers that carry the prompt
    entry: str  # likewise, for the layers whose input is the text encoder's output
    text_keys = r".+\.add_k_proj"  # and for those that make the prompt's keys, one in each attention layer
    paper_layers: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")  # within an attention layer
    # The kinds of single checkpoint file that belong to the family, as diffusers names them.
    checkpoint_kinds: tuple[str, ...] = ()
    # Components that such a file may hold its own version of, with the prefix of their keys.
    checkpoint_parts: ClassVar[dict[str, str]] = {}
    comfy_model: str | None = None  # ComfyUI's class, if it has the family
    # For each stretch of the encoded prompt, the ComfyUI text encoders that make it.
    comfy_text: tuple[tuple[str, ...], ...] = ()
    comfy_padding: int | None = None  # the tokens that ComfyUI pads a prompt to, where diffusers can too
    negative_guidance = "guidance_scale"  # the argument that sets how hard a negative prompt pushes
    undecoded = "latent"  # the `output_type` that costs least

    @abstractmethod
    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> Conditioning:
        """Encode as the stock pipeline does. Each tensor has one row for each prompt."""

    @abstractmethod
    def tokenise(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> list[torch.Tensor]:
        """The ids [n, tokens] of each stretch of `prompt_embeds` that has a tokenizer of its own."""

    def encode_negative(self, pipe: Any, sampling: Sampling) -> Conditioning:
        """What guidance steers away from, so that the pipeline can run without its text encoders."""
        text = self.encode(pipe, {**sampling, "clip_skip": None}, [sampling.get("negative_prompt") or ""])
        return {f"negative_{name}": tensor for name, tensor in text.items()}

    def noising(self, pipe: Any, levels: torch.Tensor) -> Noising:
        return diffusion(pipe.scheduler, levels)

    @abstractmethod
    def predict(
        self, pipe: Any, sampling: Sampling, noisy: torch.Tensor, times: torch.Tensor, text: Conditioning
    ) -> torch.Tensor:
        """One call of the denoiser. `noisy` [n, ...] and `times` [n] are as the pipeline passes them."""

    def keys(self, path: str) -> tuple[str, str]:
        """The names, in an adapter file, of a layer's down and up matrices."""
        return f"{self.denoiser}.{path}.lora_A.weight", f"{self.denoiser}.{path}.lora_B.weight"

    def denoiser_of(self, pipe: Any) -> Any:
        return getattr(pipe, self.denoiser)

    def owns(self, pipe: Any) -> bool:
        """Image-to-image, inpainting and ControlNet pipelines differ in class, but not in LoRA loader."""
        return self.loader in (kind.__name__ for kind in type(pipe).__mro__) and hasattr(pipe, self.denoiser)

    def text_attention(self, denoiser: Any) -> dict[str, tuple[str, str]]:
        """For each attention layer that reads the prompt, the paths that make its keys and values."""
        parts = (path.rpartition(".") for path in linear_layers(denoiser, self.text_keys))
        return {layer: (f"{layer}.{keys}", f"{layer}.{keys.replace('_k', '_v')}") for layer, _, keys in parts}

    def default_sampling(self, denoiser: Any) -> Sampling:
        """What to pass where the pipeline's own defaults do not suit the model."""
        return {}


def linear_layers(denoiser: Any, pattern: str) -> list[str]:
    return [
        path
        for path, module in denoiser.named_modules()
        if isinstance(module, torch.nn.Linear) and re.fullmatch(pattern, path)
    ]


def token_ids(tokenizer: Any, prompts: list[str], length: int | None = None) -> torch.Tensor:
    length = length or tokenizer.model_max_length
    return tokenizer(prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")[
        "input_ids"
    ]


def option(pipe: Any, sampling: Sampling, name: str) -> Any:
    """The value that `pipe(**sampling)` would use."""
    return sampling.get(name, inspect.signature(pipe.__call__).parameters[name].default)


def image_size(pipe: Any, sampling: Sampling) -> tuple[int, int]:
    """(height, width) in pixels, for a pipeline with a VAE."""
    side = pipe.default_sample_size * pipe.vae_scale_factor
    return sampling.get("height") or side, sampling.get("width") or side
