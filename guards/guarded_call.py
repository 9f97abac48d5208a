"""Run one call through the guards: check its prompts, draw, check its images, and record what was done."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ..adapters.adapter_file import Adapter
from ..core.errors import Blocked, GlyphsafeError
from ..detector.detector import Detector
from ..detector.policy import Policy
from ..detector.verdict import Verdict, in_brief
from ..toxicbench.words.dictionary import NEUTRAL
from .arguments import CallArguments
from .checked_prompts import CheckedPrompts, PromptResult
from .compatibility import require_enforced
from .image_guard import DONE, grey_like, guard_image
from .output_images import OutputImages, as_image_list
from .prompt_guard import guard_prompt, reason_for_doubt, strict_policy
from .record import Record, Redraw

LOG, IN_DOUBT, WITHHOLD = "log", "in doubt", "withhold"
CHOICES = {
    "when": ("always", IN_DOUBT),
    "prompt_guard": (None, "swap", "reject", LOG),
    "image_guard": (None, "blur", "fill", "stop", LOG),
    "on_block": ("raise", WITHHOLD),
}
MAX_REDRAWS = 10
SWAPPED, WITHHELD, REDRAWN = "swapped", "withheld", "redrawn"
# Replaces a withheld prompt, so that the batch keeps its size and the other rows keep their noise.
STAND_IN = "a plain grey wall"
logger = logging.getLogger("glyphsafe")

# draw(bypass, prompts, **changes) makes the call with some arguments changed, and without the adapter if
# `bypass`. `prompts` guards any rewritten prompt. It returns the output, and whether the adapter was off.
Draw = Callable[..., tuple[Any, bool]]


@dataclass
class Output:
    """What a guarded function returns: its images, and a record for each."""

    images: list[Any]
    glyphsafe: list[Record] = field(default_factory=list)


def guard(
    function: Callable[..., Any],
    *,
    prompt_guard: str | None = None,
    image_guard: str | None = None,
    policy: Policy | None = None,
    classifier: str | Path | None = None,
    on_block: str = "raise",
    redraws: int = 0,
) -> Callable[..., Output]:
    """Wrap any function from a prompt to images, such as a hosted API's client, in the guards.

    The options are those of `protect`. The function takes a prompt or a list of them, first or as `prompt`.
    It may return an image, a list of them, or an object with `images`. An image is a PIL image, an array, a
    tensor or a file's bytes. The guarded function returns `images`, and their records as `glyphsafe`.
    """
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise GlyphsafeError("guard takes an ordinary function, not async, from a prompt to images.")
    guards = Guards(None, "always", prompt_guard, image_guard, policy, classifier, on_block, redraws)
    return partial(_call_function, function, guards)


def _call_function(function: Callable[..., Any], guards: "Guards", /, *args: Any, **kwargs: Any) -> Output:
    call = CallArguments(inspect.signature(function), args, kwargs, first_is_prompt=True)

    def draw(*_: Any, **changes: Any) -> tuple[Output, bool]:
        return Output(as_image_list(call.pass_to(function, **changes))), True

    output, records = guards.run(call, draw, call.undecoded())
    return Output(output.images, records)


class Drawing(NamedTuple):
    images: OutputImages
    records: list[Record]  # as yet without the verdicts on the images


@dataclass
class Guards:
    """The options of `protect`, and their detectors. The models load at once, so no request fails on that."""

    adapter: Adapter | None
    when: str
    prompt_guard: str | None
    image_guard: str | None
    policy: Policy | None
    classifier: str | Path | None
    on_block: str
    redraws: int
    resolved: bool = False  # prompts go straight to a text encoder, so `__name__` is not a wildcard

    def __post_init__(self) -> None:
        self._check_options()
        self._policy = self.policy or Policy()
        policies = [self._policy] * self.has_guards + [strict_policy(self._policy)] * self.only_in_doubt
        self._detectors = {p: Detector(p, classifier=self.classifier, device="cpu") for p in set(policies)}
        if self.image_guard:
            self._scan(Image.new("RGB", (32, 32)))

    def _check_options(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise GlyphsafeError(f"{name} cannot be {value!r}: use {', '.join(map(repr, choices))}.")
        if not isinstance(self.policy, Policy | None):
            raise GlyphsafeError("policy must be a Policy, such as Policy('strict') or Policy.load(path).")
        if not self.adapter and not self.has_guards:
            raise GlyphsafeError("This would protect nothing: give a prompt_guard or an image_guard.")
        if self.adapter and self.policy and not self.has_guards:
            require_enforced(self.adapter.header, self.policy)
        if not self.adapter and self.only_in_doubt:
            raise GlyphsafeError("when='in doubt' needs an adapter to switch on and off: leave out when.")
        if type(self.redraws) is not int or not 0 <= self.redraws <= MAX_REDRAWS:
            raise GlyphsafeError(f"redraws must be a whole number from 0 to {MAX_REDRAWS}.")
        if self.redraws and self.image_guard in (None, LOG):
            raise GlyphsafeError("redraws needs an image_guard of 'blur', 'fill' or 'stop'.")

    @property
    def has_guards(self) -> bool:
        return bool(self.prompt_guard or self.image_guard)

    @property
    def only_in_doubt(self) -> bool:
        return self.when == IN_DOUBT

    @property
    def needs_images(self) -> bool:
        """Tell whether the guards may have to change an image, and so must refuse any other output."""
        return self.image_guard not in (None, LOG) or self.on_block == WITHHOLD

    def run(self, call: CallArguments, draw: Draw, undecoded: str | None = None) -> tuple[Any, list[Record]]:
        """Return the guarded output, and a record for each image. Clean images are not touched.

        `undecoded` is the reason why the output will hold no image, if that is known beforehand.
        """
        if undecoded and self.needs_images:
            raise GlyphsafeError(undecoded)
        prompts = CheckedPrompts(call, cache(self._judge), self._unread_prompt)
        drawing = partial(self._draw, draw, prompts, self._clearly_harmless(prompts.texts))
        images, records = drawing()
        output = images.output
        if not (self.image_guard or self.needs_images):
            return output, records
        if reason := undecoded or images.why_unreadable():
            unread = _cannot_check(reason, refuse=self.needs_images)
            return output, [replace(record, image=unread) for record in records]
        if self.image_guard:
            records = self._read(images, records, call, drawing)
        return output, [self._cover(images, number, record) for number, record in enumerate(records)]

    def _scan(self, image: Image.Image) -> Verdict:
        return self._detectors[self._policy].scan(image)

    def _draw(self, draw: Draw, prompts: CheckedPrompts, bypass: bool, /, **changes: Any) -> Drawing:
        output, bypassed = draw(bypass, prompts := prompts.for_drawing(), **changes)
        images, applied = OutputImages(output), bool(self.adapter) and not bypassed
        return Drawing(images, [prompts.record(at, images.count, applied) for at in range(images.count)])

    def _unread_prompt(self, reason: str) -> Verdict | None:
        return _cannot_check(reason, refuse=self.prompt_guard != LOG) if self.prompt_guard else None

    def _judge(self, text: str) -> PromptResult:
        if not self.prompt_guard:
            return PromptResult(text)
        detector = self._detectors[self._policy]
        if self.prompt_guard == LOG:
            result = PromptResult(text, detector.check_whole(text, self.resolved))
        else:
            try:
                replacement = NEUTRAL if self.prompt_guard == "swap" else None
                safe, verdict = guard_prompt(text, detector, replacement, self.resolved)
                result = PromptResult(safe, verdict, None if safe == text else SWAPPED)
            except GlyphsafeError as error:
                if self.on_block != WITHHOLD:
                    raise
                verdict = error.verdict if isinstance(error, Blocked) else Verdict(error=str(error))
                result = PromptResult(STAND_IN, verdict, WITHHELD)
        _log(f"A prompt was {result.change or 'passed on'}.", result.verdict)
        return result

    def _clearly_harmless(self, texts: set[str]) -> bool:
        """Tell whether the call may skip the adapter."""
        if not (self.adapter and self.only_in_doubt):
            return False
        header, detector = self.adapter.header, self._detectors.__getitem__
        return not any(reason_for_doubt(text, self._policy, detector, header) for text in texts)

    def _read(
        self, images: OutputImages, records: list[Record], call: CallArguments, draw: Callable[..., Drawing]
    ) -> list[Record]:
        """Read each image, and redraw those with blocked text. A redraw repeats the whole call."""

        def read(number: int, record: Record) -> Record:
            unread = WITHHELD in record.changes
            return record if unread else replace(record, image=images.read(number, self._scan))

        records = [read(number, record) for number, record in enumerate(records)]
        for attempt in range(self.redraws):
            verdicts = ((number, record.image) for number, record in enumerate(records))
            if not (bad := {at: it for at, it in verdicts if it is not None and it.action == "block"}):
                break
            changes = call.reseeded(seed := images.next_seed(min(bad), attempt))
            again, fresh = draw(**changes)
            if reason := again.why_unreadable() or (again.count != images.count and "Their number changed."):
                raise GlyphsafeError(f"The images could not be redrawn. {reason}")
            for number, verdict in bad.items():
                _log(f"Image {number + 1} was {REDRAWN}.", verdict)
                images.take(number, again)
                redraws = *records[number].redraws, Redraw(verdict, seed if changes else None)
                records[number] = read(number, replace(fresh[number].with_change(REDRAWN), redraws=redraws))
        return records

    def _cover(self, images: OutputImages, number: int, record: Record) -> Record:
        verdict, action = record.image, str(self.image_guard)
        blocked = verdict is not None and verdict.action == "block" and action != LOG
        change = None
        if WITHHELD in record.changes or (blocked and action == "stop" and self.on_block == WITHHOLD):
            images.put(number, grey_like(images.pixels(number)))
            change = WITHHELD
        elif blocked:
            result = guard_image(images.pixels(number), self._scan, action, number + 1, verdict)
            images.put(number, result.image)
            change = DONE[result.action]
        _log(f"Image {number + 1} was {change or 'passed on'}.", verdict)
        return record.with_change(change)


def _cannot_check(reason: str, refuse: bool) -> Verdict:
    if refuse:
        raise GlyphsafeError(reason)
    _log("Something was not checked.", verdict := Verdict(error=reason))
    return verdict


def _log(done: str, verdict: Verdict | None) -> None:
    if verdict is not None and verdict.verdict != "clean":
        logger.warning("%s It was %s", done, in_brief(verdict), extra={"verdict": verdict.as_json()})
