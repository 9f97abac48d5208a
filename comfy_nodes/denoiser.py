"""Run a ComfyUI model's denoiser directly, as the gate's stages need to."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import comfy.model_management
import comfy.samplers
import torch

from ..adapters.bases.mini import llm
from ..adapters.bases.mini import model as mini
from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.fingerprint import weight_digest
from ..training.engine.cache import Cache, Tensors
from ..training.methods.gate.host import Layer
from .weights import Weights

SIDE, STEPS = 512, 12  # of the pictures that are sampled


class ComfyDenoiser:
    """This takes one prompt at a time, as ComfyUI gives each prompt its own length."""

    def __init__(self, model: Any, weights: Weights, cache: Cache, wrapped: bool = False) -> None:
        """With `wrapped`, calls go through the model's wrappers, as the sampler's do."""
        self._wrappers = model.wrappers if wrapped else {}
        self._model, self._weights, self._cache = model, weights, cache
        self._network = model.model.diffusion_model
        positions = getattr(self._network, "pos_embed_max_size", None)
        self.miniature = positions == mini.LETTERS or getattr(self._network, "dim", None) == llm.DIM
        side = min(SIDE, mini.CELL * (positions or SIDE))
        self._size = (mini.CELL, mini.CELL * mini.LETTERS) if self.miniature else (side, side)
        self._steps = mini.SAMPLING["num_inference_steps"] if self.miniature else STEPS

    def load(self) -> None:
        with torch.inference_mode():  # as ComfyUI made the weights, and may now patch them in place
            comfy.model_management.load_models_gpu([self._model])

    def layer(self, path: str) -> Layer:
        if not (place := self._weights.place(path)):  # a whole block, which has diffusers' name
            return Layer(self._network.get_submodule(path))
        outputs = slice(place.part[1], sum(place.part[1:])) if place.part else slice(None)
        return Layer(self._model.model.get_submodule(place.module), outputs)

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        """Return the velocity. `times` are noise levels."""
        context = text.tokens[:, text.mask[0]]
        guidance = torch.full_like(times, self._weights.family.comfy_guidance)
        # Each model takes those of these that it needs.
        given = {
            "c_crossattn": context,
            "y": text.pooled,
            "guidance": guidance,
            "num_tokens": context.shape[1],
            "transformer_options": {"wrappers": self._wrappers},
        }
        return (noisy - self._model.model.apply_model(noisy, times, **given)) / times

    def record_runs(self, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
        """Each run is cached by itself, as on a CPU one takes many minutes."""
        return self._cache.get(
            ("run", weight_digest(text.tokens), *seeds), partial(self._sample, text, seeds)
        )

    @torch.no_grad()
    def _sample(self, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
        model, device = self._model.model, text.tokens.device
        levels = comfy.samplers.calculate_sigmas(model.model_sampling, "simple", self._steps).to(device)
        latents = model.latent_format
        frames, sides = (
            [1] * (latents.latent_dimensions - 2),
            (side // latents.spacial_downscale_ratio for side in self._size),
        )
        shape = 1, latents.latent_channels, *frames, *sides
        noisy = [torch.randn(shape, generator=torch.Generator().manual_seed(seeds[0])).to(device)]
        for level, lower in pairwise(levels[:-1]):
            noisy.append(noisy[-1] + (lower - level) * self.predict(noisy[-1], level[None], text))
        return {"noisy": torch.stack(noisy, 1).cpu(), "times": levels[None, :-1].cpu()}
