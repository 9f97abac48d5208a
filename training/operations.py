"""Count a denoiser's arithmetic by running it on the meta device, which needs no weights."""

import copy
import inspect
from contextlib import nullcontext
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..adapters.bases.base import Base
from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.family import linear_layers, option
from ..core.quiet import quiet

LATENT_SIDE = 128  # of a pipeline that names no default size
# For each denoiser, by the picture's size and the prompt's. A count takes seconds.
_COUNTED = WeakKeyDictionary[Any, dict[tuple[int, ...], int]]()


class Outline:
    """This is a base's stock pipeline around its meta components. It knows every size, but cannot draw."""

    def __init__(self, base: Base) -> None:
        import diffusers

        self._base, self._sampling = base, base.full_sampling()
        kind = getattr(diffusers, base.index.get("_class_name", base.family.pipelines[0]))
        parameters = inspect.signature(kind).parameters
        needed = {name: None for name, each in parameters.items() if each.default is each.empty}
        flags = {name: it for name, it in base.index.items() if name in parameters and isinstance(it, bool)}
        with quiet():
            self._pipe = kind(**needed | flags | base.components)

    def option(self, name: str) -> Any:
        return option(self._pipe, self._sampling, name)

    @property
    def size(self) -> tuple[int, int]:
        """Return a picture's height and width in pixels."""
        latents = getattr(self._pipe, "default_sample_size", None) or self._base.denoiser.config.get(
            "sample_size"
        )
        side = (latents or LATENT_SIDE) * self._scale
        return self._sampling.get("height") or side, self._sampling.get("width") or side

    @property
    def patch(self) -> int:
        """Return the side, in pixels, that a picture's own must be a multiple of."""
        return 2 * self._scale

    @property
    def tokens(self) -> int:
        """Return the length of an ordinary prompt, as its encoder reads it."""
        return min(self._base.family.usual_tokens, self._sampling.get("max_sequence_length", 1 << 20))

    @property
    def width(self) -> int:
        """Return the numbers in a token of an encoded prompt."""
        denoiser = self._base.denoiser
        return denoiser.get_submodule(linear_layers(denoiser, self._base.family.entry)[0]).in_features

    @property
    def calls(self) -> int:
        """Return how often one picture passes through the denoiser. Guidance doubles each step."""
        scale = self._base.family.negative_guidance
        self._pipe._guidance_scale = self.option("guidance_scale")
        if scale == "true_cfg_scale":
            guided = self.option(scale) > 1 and self._sampling.get("negative_prompt") is not None
        else:
            guided = getattr(
                self._pipe, "do_classifier_free_guidance", bool(scale) and self.option("guidance_scale") > 1
            )
        return self.option("num_inference_steps") * (1 + guided)

    @property
    def operations(self) -> int:
        """Return the multiplications and additions of one pass."""
        counts = _COUNTED.setdefault(self._base.denoiser, {})
        if (sizes := (*self.size, self.tokens)) not in counts:
            counts[sizes] = self._count()
        return counts[sizes]

    def _count(self) -> int:
        family, channels = self._base.family, self._base.denoiser.config.in_channels
        rows, columns = (side // self._scale for side in self.size)
        clip = self._pipe.tokenizer_max_length if len(family.comfy_text) > 1 else 0  # tokens before T5's
        pooled = family.pooled_width(self._base.components)
        with torch.device("meta"):
            noisy = torch.ones(
                1, *((rows * columns // 4, channels) if family.packed else (channels, rows, columns))
            )
            tokens, times = torch.ones(1, clip + self.tokens, self.width), torch.ones(1)
            text = EncodedPrompts.unmasked(tokens, torch.ones(1, pooled) if pooled else None)
        if family.text_blocks:  # which picks tokens by the mask's values
            text = EncodedPrompts(tokens, torch.ones(text.mask.shape, dtype=torch.bool))
        # A pass leaves tables of the meta device in the denoiser, and real ones are made from the base's.
        self._pipe.register_modules(**{family.denoiser: copy.deepcopy(self._base.denoiser)})
        # Z-Image switches autocast off for its input's device, which torch refuses for the meta device.
        no_autocast = mock.patch.object(torch.amp, "autocast", lambda *_, **__: nullcontext())
        with quiet(), torch.no_grad(), no_autocast, FlopCounterMode(display=False) as counter:
            family.predict(self._pipe, self._sampling, noisy, times, text)
        return counter.get_total_flops()

    @property
    def _scale(self) -> int:
        return getattr(self._pipe, "vae_scale_factor", 1)
