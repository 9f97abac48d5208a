"""A loaded base."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from .families.family import Conditioning, Family, Sampling
from .quiet import quiet


@dataclass(frozen=True)
class Model:
    family: Family
    pipe: Any
    sampling: Sampling
    negative: Conditioning = field(default_factory=dict)  # one row, for a pipeline without its encoders

    @property
    def denoiser(self) -> Any:
        return self.family.denoiser_of(self.pipe)

    def encode(self, prompts: list[str]) -> Conditioning:
        with quiet(), torch.no_grad():
            return self.family.encode(self.pipe, self.sampling, prompts)

    def encode_negative(self) -> Conditioning:
        with quiet(), torch.no_grad():
            return self.family.encode_negative(self.pipe, self.sampling)

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: Conditioning) -> torch.Tensor:
        return self.family.predict(self.pipe, self.sampling, noisy, times, text)

    def sample(self, text: Conditioning, seeds: Iterable[int], output_type: str = "pil") -> Any:
        """Run the stock pipeline on encoded prompts, each with its own seed."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        options = {**self.sampling, "output_type": output_type}
        if self.negative:
            options = {
                name: value for name, value in options.items() if not name.startswith("negative_prompt")
            }
            for name, row in self.negative.items():
                options[name] = row.to(self.denoiser.device).repeat_interleave(len(generators), 0)
        with quiet():
            return self.pipe(**options, **text, generator=generators).images
