"""These helpers say how a diffusers base draws for a measurement."""

from collections.abc import Sequence
from importlib.metadata import version

import torch
from PIL import Image

from ..adapters.bases.base import Base
from ..adapters.model import Model
from ..core.digests import digest_of
from ..core.errors import GlyphsafeError, first_line
from .samples import Sample


def drawing_batch(base: Base) -> int:
    """Return how many pictures are drawn together by default."""
    return 1 if base.large else 32


def drawing_digest(base: Base, device: str, dtype: torch.dtype) -> str:
    """Digest all that decides a picture of the base, apart from its prompt and seed."""
    kind = torch.device(device).type
    return digest_of(base.fingerprint, dict(base.sampling), kind, str(dtype), version("diffusers"))


def draw_samples(model: Model, samples: Sequence[Sample]) -> list[Image.Image]:
    """Encode the samples' prompts, and draw each with its own seed."""
    try:
        return model.sample(model.encode([s.prompt for s in samples]), [s.seed for s in samples])
    except (RuntimeError, TypeError, ValueError) as error:
        raise GlyphsafeError(
            f"The base could not draw ({first_line(error)}): check --size, or lower --batch, and run again."
        ) from error
