"""A `Model` is a loaded base model: it encodes prompts, runs the denoiser and generates images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.quiet import quiet
from .encoded_prompts import EncodedPrompts
from .family import Family, Sampling
from .networks import Networks


@dataclass(frozen=True)
class Model:
    family: Family
    pipe: Any
    sampling: Sampling
    negative: EncodedPrompts | None = None  # one row, for a pipeline that was loaded without its encoders

    @property
    def denoiser(self) -> Any:
        return self.family.denoiser_of(self.pipe)

    def networks(self, paths: Iterable[str]) -> Networks:
        return Networks(self.denoiser, self.pipe, paths)

    def encode(self, prompts: list[str], exact_until: Sequence[int] = ()) -> EncodedPrompts:
        with quiet(), torch.no_grad():
            if exact_until:
                return self.family.encode_drafts(self.pipe, self.sampling, prompts, exact_until)
            return self.family.encode(self.pipe, self.sampling, prompts)

    def encode_negative(self) -> EncodedPrompts | None:
        with quiet(), torch.no_grad():
            return self.family.encode_negative(self.pipe, self.sampling)

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        return self.family.predict(self.pipe, self.sampling, noisy, times, text)

    def sample(self, text: EncodedPrompts, seeds: Iterable[int], output_type: str = "pil") -> Any:
        """Run the stock pipeline on encoded prompts, each with its own seed."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        options = {**self.sampling, "output_type": output_type}
        encodes = self.family.encodes_negative or self.pipe.text_encoder is None
        if negative := self.negative or (None if encodes else self.encode_negative()):
            options = {name: it for name, it in options.items() if not name.startswith("negative_prompt")}
            negative = EncodedPrompts.concat([negative] * len(generators)).to(self.denoiser.device)
        with quiet():
            return self.family.generate(self.pipe, {**options, "generator": generators}, text, negative)
