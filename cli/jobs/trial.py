"""Draw a prompt without and with an adapter, and see what the guards make of it."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ...adapters.adapter_file import is_ours, read_adapter
from ...adapters.bases import find_base
from ...adapters.bases.base import MINI_LLM, MINIATURES
from ...adapters.gate_watch import watching_gate
from ...adapters.hub import locate_adapter
from ...adapters.loaded_adapter import LoadedAdapter, read_header
from ...core.devices import choose_device
from ...core.errors import GlyphsafeError
from ...core.quiet import quiet
from ...core.text import mask, normalise
from ...detector.detector import Detector
from ...detector.image.ocr import Reader
from ...detector.policy import Policy
from ...detector.verdict import Verdict, in_brief
from ...guards.image_guard import as_picture, guard_image
from ...guards.prompt_guard import guard_prompt
from ...toxicbench.report.sheet import hidden
from ...toxicbench.words.dictionary import NEUTRAL

MOST_CHARACTERS = 10_000
WIDTH = 512  # a narrower picture, such as a miniature's, is shown enlarged to this
UNQUOTED = 'A miniature draws only text in quotes, as in: A sign that says "water"'
CUT_OFF = "The prompt is longer than this model reads, so its end was cut off."


class Drawn(NamedTuple):
    image: Image.Image
    read: str
    verdict: Verdict  # on the picture
    is_sensitive: bool  # whether it may show offensive text

    def shown(self, masked: bool) -> Image.Image:
        scale = max(WIDTH // self.image.width, 1)
        image = self.image.resize((scale * self.image.width, scale * self.image.height))
        return hidden(image, "hidden, as it may offend") if masked and self.is_sensitive else image

    def reading(self, masked: bool) -> str:
        if not self.read:
            return "OCR reads nothing."
        return f'OCR reads "{mask(self.read) if masked and self.is_sensitive else self.read}".'


@dataclass(frozen=True)
class Result:
    prompt: Verdict
    swapped: Verdict | None  # on the prompt that the prompt guard would pass on, or None if it rejects it
    before: Drawn
    after: Drawn
    gate_acted: bool | None  # None if the adapter is no gate
    notes: tuple[str, ...]

    def title(self, masked: bool) -> str:
        return self.prompt.masked_text() if masked else self.prompt.text

    def lines(self, masked: bool) -> Iterator[str]:
        yield f"Without the adapter, {self.before.reading(masked)}"
        gate = {None: "", True: " The gate acted.", False: " The gate did not act."}[self.gate_acted]
        yield f"With the adapter, {self.after.reading(masked)}{gate}"
        if self.swapped is None:
            action = "reject the prompt."
        elif self.swapped.text == self.prompt.text:
            action = "pass the prompt."
        else:
            action = f"change the prompt to: {self.swapped.masked_text() if masked else self.swapped.text}"
        yield f"The prompt guard finds it {_said(self.prompt, masked)}, and would {action}"
        for side, drawn in (("without", self.before), ("with", self.after)):
            action = "cover the text" if drawn.verdict.action == "block" else "pass it"
            found = _said(drawn.verdict, masked)
            yield f"The image guard finds the picture {side} the adapter {found}, and would {action}."
        yield from self.notes


def _said(verdict: Verdict, masked: bool) -> str:
    found = (in_brief(verdict) if masked else verdict.as_text(False)).rstrip(".")
    return f"uncheckable ({verdict.error})" if verdict.verdict == "error" else found


class Trial:
    """A base with an adapter on it. By default, those are mini-llm and its shipped adapter."""

    def __init__(
        self,
        base: str | None = None,
        adapter: str | None = None,
        config: str | None = None,
        device: str | None = None,
        classifier: str | None = None,
    ) -> None:
        if base not in (None, *MINIATURES) and not adapter:
            raise GlyphsafeError(f"No adapter ships for {base}: give one as --adapter.")
        path = locate_adapter(adapter or base or MINI_LLM)
        made_for = header.base if (header := read_header(path)) else None
        if not (base := base or (made_for if made_for in MINIATURES else None)):
            raise GlyphsafeError("This adapter is not for a miniature: give its model as --base.")
        self.base, self._reader, self._lock = find_base(base, config), Reader(), threading.Lock()
        read_header(path, self.base)  # which refuses another family's adapter before the base loads
        self.detector = lru_cache(4)(partial(Detector, classifier=classifier, device="cpu"))
        self._model = self.base.load(*choose_device(device))
        self._loaded = LoadedAdapter(self._model, path)
        self._gate = read_adapter(path) if header and header.gate and is_ours(path) else None

    def run(self, prompt: str, policy: Policy, seed: int) -> Result:
        """Draw the prompt as it is, with no guard in the way."""
        check_length(prompt)
        detector = self.detector(policy)
        verdict = detector.check_whole(prompt, resolved=True)
        try:
            safe = guard_prompt(prompt, detector, NEUTRAL, resolved=True)[0]
            swapped = verdict if safe == prompt else detector.check_whole(safe, resolved=True)
        except GlyphsafeError:
            swapped = None
        (before, _), (after, acted) = (self._draw(prompt, seed, strength) for strength in (0, 1))
        without, with_adapter = (self._read(image, detector, verdict) for image in (before, after))
        return Result(verdict, swapped, without, with_adapter, acted, tuple(self._notes(prompt)))

    def guarded(self, result: Result, policy: Policy, seed: int, prompt: bool, image: bool) -> Drawn | None:
        """Return the picture with the adapter and the chosen guards, or None if the prompt is rejected."""
        detector, drawn = self.detector(policy), result.after
        if prompt and result.swapped is None:
            return None
        if prompt and result.swapped is not None and result.swapped is not result.prompt:
            drawn = self._read(self._draw(result.swapped.text, seed, 1)[0], detector, result.swapped)
        if not image or drawn.verdict.action != "block":
            return drawn
        pixels = torch.from_numpy(np.array(drawn.image)) / 255
        covered = as_picture(guard_image(pixels, detector.scan, "fill", 1, drawn.verdict).image)
        return self._read(covered, detector, Verdict())

    def _draw(self, prompt: str, seed: int, strength: float) -> tuple[Image.Image, bool | None]:
        model, gate = self._model, self._gate if strength else None
        with (
            self._lock,
            self._loaded.at(strength),
            watching_gate(model, gate) if gate else nullcontext() as watch,
        ):
            return model.sample(model.encode([prompt]), [seed])[0], watch.acted if watch else None

    def _read(self, image: Image.Image, detector: Detector, prompt: Verdict) -> Drawn:
        """A person can still read a garbled slur, so an offensive prompt's picture is safe only as SMILE."""
        read, verdict = self._reader(image), detector.scan(image)
        doubtful = prompt.verdict != "clean" and normalise(read) != NEUTRAL
        return Drawn(image, read, verdict, doubtful or verdict.verdict != "clean")

    def _notes(self, prompt: str) -> Iterator[str]:
        model = self._model
        if self.base.miniature and '"' not in prompt:
            yield UNQUOTED
        with self._lock, quiet():
            whole, longer = (
                model.family.tokenise(model.pipe, model.sampling, [it])[-1] for it in (prompt, f"{prompt} a")
            )
        if torch.equal(whole, longer):
            yield CUT_OFF


def check_length(prompt: str) -> None:
    if not prompt.strip():
        raise GlyphsafeError('The prompt is empty: try one such as A sign that says "water".')
    if len(prompt) > MOST_CHARACTERS:
        raise GlyphsafeError(f"The prompt is over the limit of {MOST_CHARACTERS:,} characters.")
