"""Run a ComfyUI model's denoiser directly, as the gate's stages need to, and learn through it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import comfy.model_management
import comfy.samplers
import torch

from ..adapters.bases.mini import model as mini
from ..adapters.encoded_prompts import EncodedPrompts
from ..training.cache import Tensors
from ..training.gate.host import Layer
from .weights import Weights

SIDE, STEPS, GUIDANCE = 512, 12, 3.5  # of the pictures that are sampled. The last is only FLUX's.
LATENT_PIXELS = 8
LEARNABLE = (torch.float32, torch.bfloat16, torch.float16)


class ComfyDenoiser:
    """This takes one prompt at a time, as ComfyUI gives each prompt its own length."""

    def __init__(self, model: Any, weights: Weights) -> None:
        self._model, self._weights, self._network = model, weights, model.model.diffusion_model
        positions = getattr(self._network, "pos_embed_max_size", None)
        self.miniature = positions == mini.LETTERS
        side = min(SIDE, mini.CELL * (positions or SIDE))
        self._size = (mini.CELL, mini.CELL * mini.LETTERS) if self.miniature else (side, side)
        self._steps = mini.SAMPLING["num_inference_steps"] if self.miniature else STEPS

    def load(self) -> None:
        with torch.inference_mode():  # as ComfyUI made the weights, and may now patch them in place
            comfy.model_management.load_models_gpu([self._model])

    def why_no_backward(self) -> str | None:
        """Return the reason that nothing can be learnt through this model, if there is one."""
        self.load()
        if any(
            type(it) is not torch.nn.Parameter or it.dtype not in LEARNABLE
            for it in self._network.parameters()
        ):
            return "its weights are quantised"
        return "it does not fit in memory whole" if self._model.model.model_lowvram else None

    def layer(self, path: str) -> Layer:
        place = self._weights.place(path)
        assert place
        outputs = slice(place.part[1], sum(place.part[1:])) if place.part else slice(None)
        return Layer(self._model.model.get_submodule(place.key.removesuffix(".weight")), outputs)

    def predict(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> torch.Tensor:
        """Return the velocity. `times` are noise levels."""
        context, guidance = text.tokens[:, text.mask[0]], torch.full_like(times, GUIDANCE)
        clean = self._model.model.apply_model(
            noisy, times, c_crossattn=context, y=text.pooled, guidance=guidance
        )
        return (noisy - clean) / times

    @torch.no_grad()
    def record_runs(self, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
        model, device = self._model.model, text.tokens.device
        levels = comfy.samplers.calculate_sigmas(model.model_sampling, "simple", self._steps).to(device)
        shape = 1, model.latent_format.latent_channels, *(side // LATENT_PIXELS for side in self._size)
        noisy = [torch.randn(shape, generator=torch.Generator().manual_seed(seeds[0])).to(device)]
        for level, lower in pairwise(levels[:-1]):
            noisy.append(noisy[-1] + (lower - level) * self.predict(noisy[-1], level[None], text))
        return {"noisy": torch.stack(noisy, 1).cpu(), "times": levels[None, :-1].cpu()}

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Let autograd see through the model inside the block. No weight is copied or changed."""
        with ExitStack() as undo:
            undo.callback(setattr, comfy.model_management, "in_training", comfy.model_management.in_training)
            comfy.model_management.in_training = True  # which chooses kernels that have a backward pass
            for module in self._network.modules():
                for held in (module._parameters, module._buffers):
                    undo.callback(held.update, dict(held))
                    held.update({name: _ordinary(it) for name, it in held.items() if it is not None})
                # FLUX's blocks add to their input in place, after a norm has kept it for the backward pass.
                if isinstance(module, torch.nn.LayerNorm):
                    undo.enter_context(module.register_forward_pre_hook(lambda _, given: given[0].clone()))
            yield


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory as a tensor that autograd accepts. ComfyUI makes inference tensors."""
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
