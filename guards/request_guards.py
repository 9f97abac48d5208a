"""`RequestGuards` checks the prompts before one call of a diffusers pipeline, and the images after it."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..adapters.adapter_file import Adapter
from ..core.errors import GlyphsafeError
from ..detector.detector import Detector
from ..detector.policy import Policy
from ..detector.verdict import Verdict, in_brief
from ..toxicbench.words.dictionary import NEUTRAL
from .doubt import doubt, strictest
from .prompt_guard import check_prompt, guard_prompt
from .text_guard import guard_image

LOG, IN_DOUBT = "log", "in doubt"
CHOICES = {
    "when": ("always", IN_DOUBT),
    "prompt_guard": (None, "swap", "reject", LOG),
    "image_guard": (None, "blur", "fill", "stop", LOG),
}
PROMPTS = ("prompt", "prompt_2", "prompt_3")
EMBEDDINGS = ("prompt_embeds", "pooled_prompt_embeds")
logger = logging.getLogger("glyphsafe")


@dataclass
class RequestGuards:
    """This loads its models when it is made, so that none fails to load in the middle of a request."""

    adapter: Adapter
    when: str
    prompt_guard: str | None
    image_guard: str | None
    policy: Policy | None
    classifier: Any

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise GlyphsafeError(f"{name} cannot be {value!r}: use {', '.join(map(repr, choices))}.")
        if not isinstance(self.policy, Policy | None):
            raise GlyphsafeError("policy must be a Policy, such as Policy('strict') or Policy.load(path).")
        self._policy = self.policy or Policy()
        policies = [self._policy] * self.guards + [strictest(self._policy)] * self.doubts
        self._detectors = {p: Detector(p, classifier=self.classifier, device="cpu") for p in set(policies)}
        if self.image_guard:
            self._detectors[self._policy].scan(Image.new("RGB", (32, 32)))

    @property
    def guards(self) -> bool:
        return bool(self.prompt_guard or self.image_guard)

    @property
    def doubts(self) -> bool:
        return self.when == IN_DOUBT

    def before(self, arguments: dict[str, Any]) -> bool:
        """Guard a call's arguments in place, and return whether it may go without the adapter."""
        if self.image_guard and (kind := self._undecoded(arguments)):
            self._cannot_check(self.image_guard, f"output_type={kind!r} gives no picture to read: use 'pil'.")
        encoded = any(arguments.get(name) is not None for name in EMBEDDINGS)
        if self.adapter.in_encoder and (encoded or arguments.get("clip_skip")):
            raise GlyphsafeError(
                "This adapter's gate is in the text encoder, which embeddings and clip_skip can go round: "
                "pass the prompt as text with no clip_skip, or train with --method refine."
            )
        if self.prompt_guard and encoded:
            self._cannot_check(self.prompt_guard, "Embeddings cannot be read: pass the prompt as text.")
        texts: list[Any] = []
        for name in (name for name in PROMPTS if arguments.get(name) is not None):
            many = isinstance(arguments[name], list | tuple)
            safe = [self._prompt(text) for text in (arguments[name] if many else [arguments[name]])]
            arguments[name] = safe if many else safe[0]
            texts += safe
        # FLUX.2 can have its language model rewrite the prompt, into one that nothing here has seen.
        if not self.doubts or encoded or not texts or arguments.get("caption_upsample_temperature"):
            return False
        header, detector = self.adapter.header, self._detectors.__getitem__
        return all(isinstance(t, str) and not doubt(t, self._policy, detector, header) for t in set(texts))

    def after(self, arguments: dict[str, Any], output: Any) -> None:
        """Guard the images in place. Clean ones are not touched."""
        if not self.image_guard or self._undecoded(arguments):
            return
        images, action = output[0], "pass" if self.image_guard == LOG else self.image_guard
        for number, image in enumerate(images):
            result = guard_image(_as_tensor(image), self._detectors[self._policy].scan, action, number + 1)
            if result.verdict.verdict != "clean":
                _log(result.reason, result.verdict)
            if result.action != "pass":
                images[number] = _like(image, result.image)

    def _undecoded(self, arguments: dict[str, Any]) -> str | None:
        kind = arguments.get("output_type")
        return kind if kind in ("latent", self.adapter.family.undecoded) else None

    def _prompt(self, text: Any) -> Any:
        if not self.prompt_guard:
            return text
        detector, safe = self._detectors[self._policy], text
        if not isinstance(text, str):
            raise GlyphsafeError(f"A prompt must be a str, not {type(text).__name__}.")
        if self.prompt_guard != LOG:
            safe, verdict = guard_prompt(text, detector, NEUTRAL if self.prompt_guard == "swap" else None)
        else:
            try:
                verdict = check_prompt(text, detector)
            except GlyphsafeError as error:
                verdict = Verdict(error=str(error))
        if verdict.verdict != "clean":
            done = "passed on" if safe == text else "swapped"
            _log(f"A prompt was {done}. It was {in_brief(verdict)}", verdict)
        return safe

    def _cannot_check(self, action: str, reason: str) -> None:
        if action != LOG:
            raise GlyphsafeError(reason)
        _log(f"Not checked. {reason}", Verdict(error=reason))


def _log(message: str, verdict: Verdict) -> None:
    logger.warning("%s", message, extra={"verdict": verdict.as_json()})


def _as_tensor(image: Any) -> torch.Tensor:
    """Convert any of a pipeline's image types to [height, width, channels], from 0 to 1."""
    if isinstance(image, Image.Image):
        return torch.from_numpy(np.array(image.convert("RGB"))) / 255
    return torch.from_numpy(image) if isinstance(image, np.ndarray) else image.movedim(0, 2)


def _like(original: Any, image: torch.Tensor) -> Any:
    if isinstance(original, Image.Image):
        return Image.fromarray((255 * image).round().byte().numpy())
    return image.numpy() if isinstance(original, np.ndarray) else image.movedim(2, 0)
