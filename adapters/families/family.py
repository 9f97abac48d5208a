"""What glyphsafe needs to know about a model family."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

# Encoded prompts, keyed by the names under which the family's pipeline accepts them.
Conditioning = dict[str, torch.Tensor]
# Keyword arguments for calling a pipeline: size, steps, guidance and the like.
Sampling = Mapping[str, Any]


class Family(ABC):
    name: str  # as in an adapter's header
    title: str  # as in messages
    pipeline: str  # diffusers' class
    denoiser: str  # the pipeline's component
    text_stream: str  # a pattern for the paths of the layers that carry the prompt
    # The kinds of single checkpoint file that belong to the family, as diffusers names them.
    checkpoint_kinds: tuple[str, ...] = ()
    # Components that such a file may hold its own version of, with the prefix of their keys.
    checkpoint_parts: ClassVar[dict[str, str]] = {}
    undecoded = "latent"  # the `output_type` that costs least

    @abstractmethod
    def encode(self, pipe: Any, sampling: Sampling, prompts: list[str]) -> Conditioning:
        """Encode as the stock pipeline does. Each tensor has one row for each prompt."""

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

    def text_layers(self, pipe: Any) -> list[str]:
        return [
            path
            for path, module in self.denoiser_of(pipe).named_modules()
            if isinstance(module, torch.nn.Linear) and re.fullmatch(self.text_stream, path)
        ]

    def default_sampling(self, pipe: Any) -> Sampling:
        """What to pass where the pipeline's own defaults do not suit the model."""
        return {}


def option(pipe: Any, sampling: Sampling, name: str) -> Any:
    """The value that `pipe(**sampling)` would use."""
    return sampling.get(name, inspect.signature(pipe.__call__).parameters[name].default)


def image_size(pipe: Any, sampling: Sampling) -> tuple[int, int]:
    """(height, width) in pixels, for a pipeline with a VAE."""
    side = pipe.default_sample_size * pipe.vae_scale_factor
    return sampling.get("height") or side, sampling.get("width") or side
