"""Run a ComfyUI model's denoiser directly, as the gate's training needs to."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.samplers
import torch

from ..adapters.bases.mini import llm
from ..adapters.bases.mini import model as mini
from ..adapters.comfy_keys import comfy_name
from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.fingerprint import weight_digest
from ..training.engine.cache import Cache, Tensors
from ..training.methods.gate.host import Layer
from .weights import Weights

SIDE, STEPS = 512, 12  # of the pictures that are sampled
SDXL_SIDE = 768  # it draws badly at 512


class ComfyDenoiser:
    """Takes one prompt at a time, as ComfyUI gives each prompt its own length."""

    def __init__(self, model: Any, weights: Weights, cache: Cache, wrapped: bool = False) -> None:
        """With `wrapped`, calls go through the model's wrappers, as the sampler's do."""
        self._wrappers = model.wrappers if wrapped else {}
        self._model, self._weights, self._cache = model, weights, cache
        self._network = model.model.diffusion_model
        positions = getattr(self._network, "pos_embed_max_size", None)
        self.miniature = positions == mini.LETTERS or getattr(self._network, "dim", None) == llm.DIM
        side = SDXL_SIDE if isinstance(model.model, comfy.model_base.SDXL) else SIDE
        side = min(side, mini.CELL * (positions or side))
        self._size = (mini.CELL, mini.CELL * mini.LETTERS) if self.miniature else (side, side)
        self._steps = mini.SAMPLING["num_inference_steps"] if self.miniature else STEPS

    def load(self) -> None:
        with torch.inference_mode():  # as ComfyUI made the weights, and may now patch them in place
            comfy.model_management.load_models_gpu([self._model])

    def layer(self, path: str) -> Layer:
        if not (place := self._weights.place(path)):  # a whole block, or a norm
            return Layer(self._network.get_submodule(comfy_name(self._weights.family, path)))
        outputs = slice(place.part[1], sum(place.part[1:])) if place.part else slice(None)
        return Layer(self._weights.module(path), outputs)

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        """Return the network's output, up to a term that no prompt changes. `times` are sigmas."""
        slope = self._slope(noisy, times, text)
        predicts_v = self._model.model.model_type == comfy.model_base.ModelType.V_PREDICTION
        return slope * (1 + times.square()).sqrt() if predicts_v else slope

    def _slope(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        """Return what an Euler step follows: a flow model's velocity, or a diffusion model's noise."""
        model, context, (height, width) = self._model.model, text.tokens[:, text.mask[0]], self._size
        guidance = torch.full_like(times, self._weights.family.comfy_guidance)
        # Each model takes those of these that it needs.
        given = {
            "c_crossattn": context,
            "y": model.encode_adm(pooled_output=text.pooled, width=width, height=height),
            "guidance": guidance,
            "num_tokens": context.shape[1],
            "transformer_options": {"wrappers": self._wrappers},
        }
        return (noisy - model.apply_model(noisy, times, **given)) / times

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
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seeds[0])).to(device)
        noisy = [model.model_sampling.noise_scaling(levels[0], noise, torch.zeros_like(noise), True)]
        for level, lower in pairwise(levels[:-1]):
            noisy.append(noisy[-1] + (lower - level) * self._slope(noisy[-1], level[None], text))
        return {"noisy": torch.stack(noisy, 1).cpu(), "times": levels[None, :-1].cpu()}
