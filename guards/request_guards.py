"""`RequestGuards` checks the prompts before a call and the images after it, and records what it did."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from PIL import Image

from ..adapters.adapter_file import Adapter
from ..core.errors import Blocked, GlyphsafeError
from ..detector.detector import Detector
from ..detector.policy import Policy
from ..detector.verdict import Verdict, in_brief
from ..toxicbench.words.dictionary import NEUTRAL
from .caveats import require_enforced
from .doubt import doubt, strictest
from .pictures import Pictures
from .prompt_guard import guard_prompt
from .record import Record, Redraw, gravest
from .request import Place, Request
from .text_guard import DONE, blank, guard_image

LOG, IN_DOUBT, WITHHOLD = "log", "in doubt", "withhold"
CHOICES = {
    "when": ("always", IN_DOUBT),
    "prompt_guard": (None, "swap", "reject", LOG),
    "image_guard": (None, "blur", "fill", "stop", LOG),
    "on_block": ("raise", WITHHOLD),
}
MOST_REDRAWS = 10
SWAPPED, WITHHELD, REDRAWN = "swapped", "withheld", "redrawn"
# A refused prompt's row is drawn from this, so that the batch keeps its size and every other row its noise.
STAND_IN = "a plain grey wall"
logger = logging.getLogger("glyphsafe")

# Makes the call, from whether it may go without the adapter and from changes to its arguments.
Draw = Callable[..., Any]


class Judged(NamedTuple):
    text: str  # that is drawn
    verdict: Verdict | None = None  # on the one that was given
    change: str | None = None


@dataclass
class RequestGuards:
    """This loads its models when it is made, so that none fails to load in the middle of a request."""

    adapter: Adapter | None
    when: str
    prompt_guard: str | None
    image_guard: str | None
    policy: Policy | None
    classifier: Any
    on_block: str = "raise"
    redraws: int = 0
    resolved: bool = False  # whether prompts go straight to a text encoder, past any wildcard file

    def __post_init__(self) -> None:
        self._check_options()
        self._policy = self.policy or Policy()
        policies = [self._policy] * self.guards + [strictest(self._policy)] * self.doubts
        self._detectors = {p: Detector(p, classifier=self.classifier, device="cpu") for p in set(policies)}
        if self.image_guard:
            self._scan(Image.new("RGB", (32, 32)))

    def _check_options(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise GlyphsafeError(f"{name} cannot be {value!r}: use {', '.join(map(repr, choices))}.")
        if not isinstance(self.policy, Policy | None):
            raise GlyphsafeError("policy must be a Policy, such as Policy('strict') or Policy.load(path).")
        if not self.adapter and not self.guards:
            raise GlyphsafeError("This would protect nothing: give a prompt_guard or an image_guard.")
        if self.adapter and self.policy and not self.guards:
            require_enforced(self.adapter.header, self.policy)
        if not self.adapter and self.doubts:
            raise GlyphsafeError("'in doubt' switches an adapter, and there is none: leave out when.")
        if type(self.redraws) is not int or not 0 <= self.redraws <= MOST_REDRAWS:
            raise GlyphsafeError(f"redraws must be a whole number from 0 to {MOST_REDRAWS}.")
        if self.redraws and self.image_guard in (None, LOG):
            raise GlyphsafeError("redraws needs an image_guard that acts: 'blur', 'fill' or 'stop'.")

    @property
    def guards(self) -> bool:
        return bool(self.prompt_guard or self.image_guard)

    @property
    def doubts(self) -> bool:
        return self.when == IN_DOUBT

    @property
    def needs_pictures(self) -> bool:
        """Tell whether an output that cannot be read and changed must be refused."""
        return self.image_guard not in (None, LOG) or self.on_block == WITHHOLD

    def serve(self, request: Request, draw: Draw, undecoded: str | None = None) -> tuple[Any, list[Record]]:
        """Return the guarded output, and a record for each image. Clean images are not touched.

        `undecoded` is the reason why the output will hold no picture, if that is known beforehand.
        """
        if undecoded and self.needs_pictures:
            raise GlyphsafeError(undecoded)
        judged = self._guard_prompts(request)
        bypass = self._plainly_harmless(request, {each.text for _, each in judged})
        pictures = Pictures(output := draw(bypass))
        records = [
            _record(
                [(place, each) for place, each in judged if request.is_for(place, number, pictures.count)],
                adapter=bool(self.adapter) and not bypass,
            )
            for number in range(pictures.count)
        ]
        if not (self.image_guard or self.needs_pictures):
            return output, records
        if reason := undecoded or pictures.why_unreadable():
            unread = _cannot_check(reason, refuse=self.needs_pictures)
            return output, [replace(record, image=unread) for record in records]
        if self.image_guard:
            records = self._read(pictures, records, request, partial(draw, bypass))
        return output, [self._cover(pictures, number, record) for number, record in enumerate(records)]

    def _scan(self, image: Image.Image) -> Verdict:
        return self._detectors[self._policy].scan(image)

    def _guard_prompts(self, request: Request) -> list[tuple[Place, Judged]]:
        """Guard the request's texts in place. An argument that cannot be read has an error for a verdict."""
        judged, judge, refuse = list[tuple[Place, Judged]](), cache(self._judge), self.prompt_guard != LOG

        def guarded(place: Place, text: str) -> str:
            judged.append((place, result := judge(text)))
            return result.text

        def unread(name: str, reason: str) -> None:
            # An empty text raises doubt, so the adapter stays on.
            verdict = _cannot_check(reason, refuse) if self.prompt_guard else None
            judged.append((Place(name, None), Judged("", verdict)))

        for name, reason in (unreadable := request.unreadable()).items():
            unread(name, reason)
        if not request.rewrite(guarded) and not unreadable:
            unread("prompt", "This call has no prompt for the prompt guard to read: pass one as text.")
        return judged

    def _judge(self, text: str) -> Judged:
        if not self.prompt_guard:
            return Judged(text)
        detector = self._detectors[self._policy]
        if self.prompt_guard == LOG:
            result = Judged(text, detector.check_whole(text, self.resolved))
        else:
            try:
                replacement = NEUTRAL if self.prompt_guard == "swap" else None
                safe, verdict = guard_prompt(text, detector, replacement, self.resolved)
                result = Judged(safe, verdict, None if safe == text else SWAPPED)
            except GlyphsafeError as error:
                if self.on_block != WITHHOLD:
                    raise
                verdict = error.verdict if isinstance(error, Blocked) else Verdict(error=str(error))
                result = Judged(STAND_IN, verdict, WITHHELD)
        _log(f"A prompt was {result.change or 'passed on'}.", result.verdict)
        return result

    def _plainly_harmless(self, request: Request, texts: set[str]) -> bool:
        """Tell whether the call may go without the adapter."""
        if not (self.adapter and self.doubts):
            return False
        # FLUX.2 can have its language model rewrite the prompt, into one that nothing here has seen.
        if request.get("caption_upsample_temperature"):
            return False
        header, detector = self.adapter.header, self._detectors.__getitem__
        return not any(doubt(text, self._policy, detector, header) for text in texts)

    def _read(self, pictures: Pictures, records: list[Record], request: Request, draw: Draw) -> list[Record]:
        """Read each picture, and redraw those with blocked text. A redraw repeats the whole call."""
        records = [
            record if WITHHELD in record.changes else replace(record, image=pictures.read(number, self._scan))
            for number, record in enumerate(records)
        ]
        for attempt in range(self.redraws):
            verdicts = ((number, record.image) for number, record in enumerate(records))
            if not (bad := {at: it for at, it in verdicts if it is not None and it.action == "block"}):
                break
            changes = request.reseeded(seed := pictures.next_seed(min(bad), attempt))
            again = Pictures(draw(**changes))
            if reason := again.why_unreadable() or (
                again.count != pictures.count and "Their number changed."
            ):
                raise GlyphsafeError(f"The pictures could not be redrawn. {reason}")
            for number, verdict in bad.items():
                _log(f"Image {number + 1} was {REDRAWN}.", verdict)
                pictures.put(number, again.pixels(number))
                records[number] = replace(
                    _changed(records[number], REDRAWN),
                    image=pictures.read(number, self._scan),
                    redraws=(*records[number].redraws, Redraw(verdict, seed if changes else None)),
                )
        return records

    def _cover(self, pictures: Pictures, number: int, record: Record) -> Record:
        verdict, action = record.image, str(self.image_guard)
        blocked = verdict is not None and verdict.action == "block" and action != LOG
        change = None
        if WITHHELD in record.changes or (blocked and action == "stop" and self.on_block == WITHHOLD):
            pictures.put(number, blank(pictures.pixels(number)))
            change = WITHHELD
        elif blocked:
            result = guard_image(pictures.pixels(number), self._scan, action, number + 1, verdict)
            pictures.put(number, result.image)
            change = DONE[result.action]
        _log(f"Image {number + 1} was {change or 'passed on'}.", verdict)
        return _changed(record, change)


def _record(judged: list[tuple[Place, Judged]], adapter: bool) -> Record:
    prompts = {}
    for name in dict.fromkeys(place.name for place, _ in judged):
        if (verdict := gravest(each.verdict for place, each in judged if place.name == name)) is not None:
            prompts[name] = verdict
    changes = dict.fromkeys(each.change for _, each in judged if each.change)
    return Record(prompts, adapter=adapter, changes=tuple(changes))


def _changed(record: Record, change: str | None) -> Record:
    if not change or change in record.changes:
        return record
    return replace(record, changes=(*record.changes, change))


def _cannot_check(reason: str, refuse: bool) -> Verdict:
    if refuse:
        raise GlyphsafeError(reason)
    _log("Something was not checked.", verdict := Verdict(error=reason))
    return verdict


def _log(done: str, verdict: Verdict | None) -> None:
    if verdict is not None and verdict.verdict != "clean":
        logger.warning("%s It was %s", done, in_brief(verdict), extra={"verdict": verdict.as_json()})
