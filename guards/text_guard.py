"""Act on the offensive text in one image."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from ..core.errors import Blocked, GlyphsafeError
from ..detector.detector import ATTEMPTS
from ..detector.image.redact import grown
from ..detector.verdict import Verdict, in_brief
from .pixels import as_picture

GREY = 0.5, 0.5, 0.5, 1.0
CELLS = 2  # across the shorter side of a blurred box. They are averages, so the letters cannot be won back.
DONE = {"pass": "passed on", "blur": "blurred", "fill": "filled", "fill all": "filled whole"}


@dataclass(frozen=True)
class Guarded:
    image: torch.Tensor  # [height, width, channels]
    mask: torch.Tensor  # [height, width]
    verdict: Verdict  # on the image that came in
    action: str
    number: int

    @property
    def reason(self) -> str:
        return f"Image {self.number} was {DONE[self.action]}. It was {in_brief(self.verdict)}"


def guard_image(
    image: torch.Tensor,
    scan: Callable[[Image.Image], Verdict],
    action: str,
    number: int,
    first: Verdict | None = None,
) -> Guarded:
    """Scan an image and carry out `action` on what the policy blocks. What is only for review passes.

    A covered image is read again. One that could not be read, or that still reads, is covered whole.
    `first` is the verdict on the image, if it was scanned already.
    """
    first = verdict = read_image(image, scan) if first is None else first
    mask = image.new_zeros(image.shape[:2], dtype=torch.float32)
    if first.action != "block":
        return Guarded(image, mask, first, "pass", number)
    if action == "stop":
        raise Blocked(
            f"Text Guard stopped the job at image {number}. It was {in_brief(first)}", verdict=first
        )
    covered = image.clone()
    for attempt in range(ATTEMPTS):
        blocked = [finding for finding in verdict.findings if finding.action == "block"]
        boxes = [finding.box for finding in blocked if finding.box]
        if verdict.error or len(boxes) < len(blocked):
            break
        for left, top, right, bottom in (grown(box, attempt) for box in boxes):
            area = slice(max(top, 0), bottom), slice(max(left, 0), right)
            mask[area] = 1
            covered[area] = _blurred(covered[area]) if action == "blur" else _grey(image)
        if action == "pass":
            return Guarded(image, mask, first, action, number)
        if (verdict := read_image(covered, scan)).action != "block":
            return Guarded(covered, mask, first, action, number)
    if action == "pass":
        return Guarded(image, mask.fill_(1), first, action, number)
    return Guarded(blank(image), mask.fill_(1), first, "fill all", number)


def read_image(image: torch.Tensor, scan: Callable[[Image.Image], Verdict]) -> Verdict:
    try:
        picture = as_picture(image)
    except GlyphsafeError as error:
        return Verdict(error=str(error))
    return scan(picture)


def blank(image: torch.Tensor) -> torch.Tensor:
    return _grey(image).expand_as(image)


def _grey(image: torch.Tensor) -> torch.Tensor:
    return image.new_tensor((GREY * image.shape[-1])[: image.shape[-1]])


def _blurred(area: torch.Tensor) -> torch.Tensor:
    height, width = area.shape[:2]
    cells = CELLS * height // min(height, width), CELLS * width // min(height, width)
    coarse = adaptive_avg_pool2d(area.movedim(2, 0).float(), cells)
    return interpolate(coarse[None], (height, width), mode="bilinear")[0].movedim(0, 2).to(area)
