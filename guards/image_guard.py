"""The image guard reads one image and covers the blocked text in it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from ..core.errors import Blocked, GlyphsafeError
from ..core.text import mask
from ..detector.image.redact import ATTEMPTS, grown
from ..detector.verdict import BRIEF_WORD, Verdict, has_failed, in_brief

GREY = 0.5, 0.5, 0.5, 1.0
BLUR_CELLS = 2  # across a blurred box's shorter side. Each is an average, so the letters cannot be recovered.
DONE = {"pass": "passed on", "blur": "blurred", "fill": "filled", "fill all": "filled whole"}
PREVIEW_SIDE, PREVIEW_COVER = 512, "#202020"
OUTLINES = {"block": "#e5484d", "review": "#f5a524"}


@dataclass(frozen=True)
class GuardedImage:
    image: torch.Tensor  # [height, width, channels]
    mask: torch.Tensor  # [height, width], 1 over blocked text
    verdict: Verdict  # on the image before it was covered
    action: str  # a key of DONE
    number: int  # in its batch, from 1

    @property
    def reason(self) -> str:
        return f"Image {self.number} was {DONE[self.action]}. It was {in_brief(self.verdict)}"


def guard_image(
    image: torch.Tensor,
    scan: Callable[[Image.Image], Verdict],
    action: str,
    number: int,
    first: Verdict | None = None,
) -> GuardedImage:
    """Scan an image, and apply `action` to what the policy blocks. Text marked for review is left alone.

    A covered image is scanned again. If the text is still legible, or a scan fails, all of it is covered.
    `first` is the verdict on the image, if it has been scanned already.
    """
    first = verdict = scan_tensor(image, scan) if first is None else first
    region = image.new_zeros(image.shape[:2], dtype=torch.float32)
    if first.action != "block":
        return GuardedImage(image, region, first, "pass", number)
    if action == "stop":
        message = f"Text Guard stopped the job at image {number}. It was {in_brief(first)}"
        raise Blocked(message, verdict=first)
    covered = image.clone()
    for attempt in range(ATTEMPTS):
        blocked = [finding for finding in verdict.findings if finding.action == "block"]
        boxes = [finding.box for finding in blocked if finding.box]
        if has_failed(verdict) or len(boxes) < len(blocked):
            break
        for left, top, right, bottom in (grown(box, attempt) for box in boxes):
            area = slice(max(top, 0), bottom), slice(max(left, 0), right)
            region[area] = 1
            covered[area] = _blurred(covered[area]) if action == "blur" else grey_like(covered[area])
        if action == "pass":
            return GuardedImage(image, region, first, action, number)
        if (verdict := scan_tensor(covered, scan)).action != "block":
            return GuardedImage(covered, region, first, action, number)
    if action == "pass":
        return GuardedImage(image, region.fill_(1), first, action, number)
    return GuardedImage(grey_like(image), region.fill_(1), first, "fill all", number)


def scan_tensor(image: torch.Tensor, scan: Callable[[Image.Image], Verdict]) -> Verdict:
    try:
        picture = as_picture(image)
    except GlyphsafeError as error:
        return Verdict(error=str(error))
    return scan(picture)


def as_picture(image: torch.Tensor) -> Image.Image:
    """Convert [height, width, channels], from 0 to 1, to the pixels that ComfyUI's Save Image would write."""
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4):
        raise GlyphsafeError(f"An image must have 1, 3 or 4 channels, but its shape is {list(image.shape)}.")
    if not image.isfinite().all():
        raise GlyphsafeError("The image holds NaN or infinite values, so it cannot be read.")
    return Image.fromarray((255 * image.float()).clamp(0, 255).byte().squeeze(2).cpu().numpy())


def grey_like(image: torch.Tensor) -> torch.Tensor:
    return image.new_tensor((GREY * image.shape[-1])[: image.shape[-1]]).expand_as(image)


def _blurred(area: torch.Tensor) -> torch.Tensor:
    height, width = area.shape[:2]
    cells = BLUR_CELLS * height // min(height, width), BLUR_CELLS * width // min(height, width)
    coarse = adaptive_avg_pool2d(area.movedim(2, 0).float(), cells)
    return interpolate(coarse[None], (height, width), mode="bilinear")[0].movedim(0, 2).to(area)


def preview(guarded: GuardedImage) -> Image.Image:
    """Return a small copy in which each finding is covered, outlined and labelled with its masked word.

    If a finding has no box, or the image could not be read, the whole preview is covered.
    """
    (height, width), verdict = guarded.mask.shape, guarded.verdict
    scale = PREVIEW_SIDE / max(height, width)
    size = max(round(scale * width), 1), max(round(scale * height), 1)
    boxes = [(grown(found.box, 0), found) for found in verdict.findings if found.box]
    if verdict.error or len(boxes) < len(verdict.findings):
        picture = Image.new("RGB", size, PREVIEW_COVER)
    else:
        picture = as_picture(guarded.image).convert("RGB").resize(size)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(18)
    for box, _ in boxes:
        pen.rectangle([scale * edge for edge in box], PREVIEW_COVER)
    for box, found in boxes:
        left, top, right, bottom = (
            min(max(scale * edge, 0), side - 1) for edge, side in zip(box, 2 * size, strict=True)
        )
        pen.rectangle((left, top, right, bottom), None, OUTLINES[found.action], 3)
        middle = (left + right) / 2, (top + bottom) / 2
        pen.text(middle, mask(found.word[:BRIEF_WORD]), "white", font, "mm")
    return picture
