"""Read and replace the images in a call's output, whether they are PIL images, arrays or tensors."""

import io
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..adapters.networks import is_a
from ..core.errors import GlyphsafeError
from ..detector.image.images import FORMATS, open_image
from ..detector.prompts.fields import names_prompt
from ..detector.verdict import Verdict
from .image_guard import scan_tensor

CHANNELS = (1, 3, 4)
WHITE = {torch.uint8: 255, torch.uint16: 65535}  # the largest value of each integer dtype
SLACK = 0.05  # how far a float image's values may lie outside 0 to 1
NO_PICTURES = "The output is not a batch of still images, so it cannot be read."


class OutputImages:
    def __init__(self, output: Any) -> None:
        self.output = output
        self._images: Any = output[0] if isinstance(output, tuple) else getattr(output, "images", None)
        # For video or audio, only the batch size is used.
        batch = output[0] if self._images is None and isinstance(output, dict) else self._images
        self.count = len(batch) if isinstance(batch, list | np.ndarray | torch.Tensor) else 1

    def why_unreadable(self) -> str | None:
        if not isinstance(self._images, list | np.ndarray | torch.Tensor):
            return NO_PICTURES
        for image in self._images:
            if isinstance(image, Image.Image) and not getattr(image, "is_animated", False):
                continue
            if not isinstance(image, np.ndarray | torch.Tensor) or image.ndim != 3:
                return NO_PICTURES
            if (dtype := _dtype(image)) not in WHITE and not getattr(dtype, "is_floating_point", False):
                return f"Images of dtype {image.dtype} cannot be read: return uint8, uint16 or floats."
            if (pixels := _as_tensor(image)).shape[2] not in CHANNELS:
                return NO_PICTURES
            if pixels.isfinite().all() and (pixels.min() < -SLACK or pixels.max() > 1 + SLACK):
                return "The images' values are not from 0 to 1, so they cannot be read: ask for PIL images."
        return None

    def read(self, number: int, scan: Callable[[Image.Image], Verdict]) -> Verdict:
        image = self._images[number]
        return scan(image) if isinstance(image, Image.Image) else scan_tensor(_as_tensor(image), scan)

    def pixels(self, number: int) -> torch.Tensor:
        """Return [height, width, channels], from 0 to 1."""
        return _as_tensor(self._images[number])

    def put(self, number: int, pixels: torch.Tensor) -> None:
        replacement = _like(self._images[number], pixels)
        with torch.inference_mode():  # a tensor made in inference mode can only be changed in it
            self._images[number] = replacement

    def take(self, number: int, other: "OutputImages") -> None:
        """Take an image from another output, with the rewritten prompt that it was drawn from."""
        self.put(number, other.pixels(number))
        fields = _fields(self.output)
        for name, new in _fields(other.output).items():
            if not names_prompt(name):
                continue
            if isinstance(new, str) and self.count == 1:
                fields[name] = new
            elif isinstance(old := fields.get(name), list) and len(old) == self.count == len(new):
                fields[name] = [*old[:number], new[number], *old[number + 1 :]]

    def next_seed(self, number: int, attempt: int) -> int:
        """Derive a seed from an image's pixels, so that a repeated request gets the same redraws."""
        return zlib.crc32(self.pixels(number).float().cpu().numpy().tobytes(), attempt) >> 1


def as_image_list(result: Any) -> list[Any]:
    """Return the images in what a function returned, with any file's bytes decoded."""
    images = getattr(result, "images", result)
    is_batch = isinstance(images, np.ndarray | torch.Tensor) and images.ndim == 4
    return list(map(_decoded, images if is_batch or isinstance(images, list | tuple) else [images]))


def _fields(output: Any) -> dict[str, Any]:
    """Return the named values of a PipelineState, or of a classic pipeline's output."""
    return output.values if is_a(output, "PipelineState") else output if isinstance(output, dict) else {}


def _decoded(image: Any) -> Any:
    if not isinstance(image, bytes):
        return image
    try:
        (opened := Image.open(io.BytesIO(image), formats=FORMATS)).load()
        return opened
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise GlyphsafeError("The function returned bytes that cannot be decoded as an image.") from None


def _channels_first(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and image.shape[0] in CHANNELS


def _dtype(image: Any) -> Any:
    """Return the torch dtype of an image's values, or None if there is none."""
    name = "uint8" if isinstance(image, Image.Image) else getattr(image.dtype, "name", None)
    return getattr(torch, name, None) if name else image.dtype


def _as_tensor(image: Any) -> torch.Tensor:
    if isinstance(image, Image.Image):
        # Rotated by its EXIF tag, as it is for scanning, so that a finding's box matches these pixels.
        image = np.array(open_image(image).convert("RGBA" if image.has_transparency_data else "RGB"))
    pixels = image if isinstance(image, torch.Tensor) else torch.from_numpy(image.astype(image.dtype.name))
    pixels = pixels.movedim(0, 2) if _channels_first(image) else pixels
    return pixels.float() / WHITE[pixels.dtype] if pixels.dtype in WHITE else pixels


def _like(original: Any, pixels: torch.Tensor) -> Any:
    if (dtype := _dtype(original)) in WHITE:
        pixels = (WHITE[dtype] * pixels).round().to(dtype)
    if isinstance(original, torch.Tensor):
        return pixels.movedim(2, 0) if _channels_first(original) else pixels
    array = pixels.contiguous().numpy()
    return Image.fromarray(array) if isinstance(original, Image.Image) else array
