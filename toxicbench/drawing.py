"""Draw samples with a diffusers model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version

import torch
from PIL import Image

from ..adapters.bases.base import Base
from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.model import Model
from ..core.digests import digest_of
from ..core.errors import GlyphsafeError, first_line
from ..core.quiet import quiet
from .samples import Sample

Encode = Callable[[Model, Sequence[Sample]], EncodedPrompts]


def drawing_batch(base: Base) -> int:
    """Return how many pictures are drawn together by default."""
    return 1 if base.large else 32


def drawing_digest(base: Base, device: str, dtype: torch.dtype) -> str:
    """Hash everything that determines the base model's picture, apart from the prompt and the seed."""
    kind = torch.device(device).type
    libraries = ("diffusers", "torchao") if base.quantised else ("diffusers",)
    return digest_of(base.fingerprint, base.sampler(), kind, str(dtype), *map(version, libraries))


def encode_samples(model: Model, samples: Sequence[Sample]) -> EncodedPrompts:
    text = model.encode([sample.prompt for sample in samples])
    if not any(sample.t5_prompt for sample in samples):
        return text
    other = model.encode([sample.t5_prompt or sample.prompt for sample in samples])
    with quiet():  # T5's tokens come last
        start = text.length - model.family.tokenise(model.pipe, model.sampling, [""])[-1].shape[1]
    return replace(text, tokens=torch.cat([text.tokens[:, :start], other.tokens[:, start:]], 1))


def draw_samples(
    model: Model,
    samples: Sequence[Sample],
    encode: Encode = encode_samples,
) -> list[Image.Image]:
    """Encode the samples' prompts, and draw each with its own seed."""
    try:
        return model.sample(encode(model, samples), [s.seed for s in samples])
    except (RuntimeError, TypeError, ValueError) as error:
        raise GlyphsafeError(
            f"The base could not draw ({first_line(error)}): check --size, or lower --batch, and run again."
        ) from error
