"""Convert an image tensor to a PIL image."""

import torch
from PIL import Image

from ..core.errors import GlyphsafeError


def as_picture(image: torch.Tensor) -> Image.Image:
    """Convert [height, width, channels], from 0 to 1, to the pixels that ComfyUI's Save Image would write."""
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4):
        raise GlyphsafeError(f"An image must have 1, 3 or 4 channels, but its shape is {list(image.shape)}.")
    if not image.isfinite().all():
        raise GlyphsafeError("The image holds values that are not numbers.")
    return Image.fromarray((255 * image.float()).clamp(0, 255).byte().squeeze(2).cpu().numpy())
