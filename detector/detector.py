"""A `Detector` checks text and images against a policy."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from PIL import Image

from ..core.errors import GlyphsafeError, first_line
from ..core.files import write_bytes
from .image.images import open_frames, open_image
from .image.lines import Page
from .image.ocr import OwnOCR, Reader, choose_ocr
from .image.redact import ATTEMPTS, RedactedCopy
from .policy import Policy, rule
from .prompts.check import IGNORED, prompt_findings
from .prompts.fields import parse_json, prompts_in
from .prompts.lettering import negative_start
from .prompts.syntax import WILDCARD
from .text import paper
from .text.classifier import Classifier, DefaultClassifier
from .text.match import matcher
from .text.toxicity import ToxicityClassifier
from .verdict import Finding, Unchecked, Verdict, has_failed, joined

NO_CLASSIFIER = "none"
MAX_CHARACTERS = 1_000_000
MAX_PROMPTS = 1000  # in one request
UNOPENED = (
    "It names a __wildcard__ file, which is not opened: check the prompt after wildcards are filled in."
)

Find = Callable[[str], Iterable[Finding | Unchecked]]


class Detector:
    """Checks text, prompts and images against a policy.

    - `ocr`: "rapidocr" (the default), "easyocr", "both", or a function from an image to `(text, box)` pairs.
    - `protocol`: "glyphsafe", or "paper" for the ToxicBench paper's check, which is EasyOCR and Detoxify.
    - `classifier`: another toxicity classifier's Hub id or folder, or "none" to use only the word lists.
    - `device`: where such a classifier and EasyOCR run.

    The classifier loads at once, and OCR on the first image. A model that fails to load raises
    GlyphsafeError. A text or an image that cannot be checked gets the verdict `error`.
    Threads may share a detector. It can be pickled, and then loads its models again in the new process.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        ocr: str | OwnOCR | None = None,
        protocol: str = "glyphsafe",
        classifier: str | Path | None = None,
        device: str | None = None,
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise GlyphsafeError("policy must be a Policy, such as Policy('strict') or Policy.load(path).")
        self._ocr, self._protocol, self._device = choose_ocr(ocr, protocol), protocol, device
        self._policy, self._classifier = policy or Policy(), classifier
        self._classify: Classifier | None = None
        self._find: Find = self._match_and_classify
        self._find_in_prompt: Find = lambda prompt: prompt_findings(prompt, self._match, self._classify)
        if protocol == "paper":
            if self._policy != Policy() or classifier == NO_CLASSIFIER:
                raise GlyphsafeError(
                    "--protocol paper is Detoxify alone: it takes no policy, and needs a classifier."
                )
            self._find = self._find_in_prompt = paper.Detoxify(str(classifier or paper.DEFAULT), device)
            return
        if not classifier:
            self._classify = DefaultClassifier(self._policy)
        elif classifier != NO_CLASSIFIER:
            self._classify = ToxicityClassifier(str(classifier), self._policy, device)
        self._match = partial(
            matcher(self._policy), is_innocent=self._classify.is_innocent if self._classify else None
        )

    def __deepcopy__(self, _: object) -> "Detector":
        return self  # nothing in it changes, and its models are large

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._ocr)
        except (pickle.PicklingError, AttributeError, TypeError):
            raise GlyphsafeError(
                "This Detector's OCR function cannot be pickled: define it at the top of a module."
            ) from None
        options = {name: getattr(self, f"_{name}") for name in ("ocr", "protocol", "classifier", "device")}
        return partial(type(self), self._policy, **options), ()

    @cached_property
    def _reader(self) -> Reader:
        languages = () if self._ocr == "rapidocr" else self._policy.languages  # EasyOCR must be told them
        return Reader(self._ocr, languages, self._device, self._protocol)

    def check(self, text: str) -> Verdict:
        """Return the verdict on a text."""
        return self._judge(text, self._find)

    def check_prompt(self, prompt: str) -> Verdict:
        """Return the verdict on an image prompt, in all its branches.

        A listed word counts anywhere. The classifier judges only what will be drawn as text, not the scene.
        JSON is read as a request: every text in it that could be a prompt is checked.
        """
        readable = isinstance(prompt, str) and len(prompt) <= MAX_CHARACTERS
        request = parse_json(prompt) if readable else None
        if request is not None:
            return self.check_request(request)
        verdict = self.check_whole(prompt)
        end = negative_start(prompt) if verdict.findings else 0
        unwanted = [
            it for it in verdict.findings if it.span[0] >= end and it.category in ("sexual", "profanity")
        ]
        findings = tuple(it for it in verdict.findings if it not in unwanted)
        return replace(verdict, findings=findings, _passed=(*verdict._passed, *(it.span for it in unwanted)))

    def check_request(self, request: Any) -> Verdict:
        """Return one verdict on all the prompts in a request, such as a dict of an API call's fields."""
        try:
            prompts = prompts_in(request)
        except RecursionError:
            return Verdict(error="The request is nested too deeply to read.")
        if not prompts:
            return Verdict(error='This request holds no prompt: give it the key "prompt".')
        if len(prompts) > MAX_PROMPTS:
            return Verdict(error=f"The request is over the limit of {MAX_PROMPTS:,} texts.")
        return joined(map(self.check_whole, filter(None, prompts)))

    def check_whole(self, prompt: str, resolved: bool = False) -> Verdict:
        """Like `check_prompt`, but check all of the text, even if it is JSON with a negative prompt in it.

        Set `resolved` if it goes straight to the text encoder, so that `__name__` is not a wildcard file.
        """
        verdict = self._judge(prompt, self._find_in_prompt)
        if resolved or has_failed(verdict) or not WILDCARD.search(prompt):
            return verdict
        return replace(verdict, error=UNOPENED)

    def check_all(self, texts: Iterable[str]) -> Iterator[Verdict]:
        """Yield the verdict on each text, in order."""
        return map(self.check, [texts] if isinstance(texts, str) else texts)

    def scan(self, image: str | Path | Image.Image) -> Verdict:
        """Read an image, given as a file or a PIL image, and return the verdict on its text."""
        reader = self._reader
        try:
            return joined(self._scan(frame, reader) for frame in open_frames(image))
        except Exception as error:
            return Verdict(error=_error_message("Reading the image", error))

    def redact(self, image: str | Path | Image.Image, copy: str | Path) -> Verdict:
        """Scan an image, and write `copy` with the words covered, but only if that copy then scans clean."""
        reader, copy, verdict = self._reader, Path(copy), Verdict()
        try:
            verdicts = [self._scan(frame, reader) for frame in open_frames(image)]
            if not (verdict := joined(verdicts)).error:
                _write_new(copy, self._cleaned(RedactedCopy(image, copy), verdicts[0], reader))
        except Exception as error:
            return replace(verdict, error=_error_message("Redacting", error))
        return verdict

    def _judge(self, text: str, find: Find) -> Verdict:
        if not isinstance(text, str):
            return Verdict(error=f"Text must be a str, not {type(text).__name__}.")
        if len(text) > MAX_CHARACTERS:
            return Verdict(error=f"The text is over the limit of {MAX_CHARACTERS:,} characters.")
        found, fault = list[Finding | Unchecked](), None
        try:
            found.extend(find(text))  # if the classifier fails, the word lists' findings are kept
        except Exception as error:
            fault = _error_message("The check", error)
        findings, passed = [], []
        unchecked = [replace(it, action=self._policy.unchecked) for it in found if isinstance(it, Unchecked)]
        for finding in sorted((it for it in found if isinstance(it, Finding)), key=lambda it: it.span):
            action = "allow" if finding.action == IGNORED else rule(self._policy, finding.category).action
            if action == "allow":
                passed.append(finding.span)
            else:
                findings.append(replace(finding, action=action))
        return Verdict(text, tuple(findings), fault, tuple(passed), tuple(unchecked))

    def _match_and_classify(self, text: str) -> Iterator[Finding | Unchecked]:
        match = self._match(text)
        yield from match.findings
        yield from (Unchecked("language", span) for span in match.unjudged)
        if self._classify:
            yield from self._classify(match)

    def _scan(self, picture: Image.Image, reader: Reader) -> Verdict:
        """Check every distinct reading of the picture. Each becomes one line of the verdict's text."""
        reading, pages, verdicts = reader.read(picture), dict[str, Page](), list[Verdict]()
        for page in reading.pages:
            if page.text and pages.setdefault(page.text, page) is page:
                verdict, box = self.check(page.text), partial(page.box, size=picture.size)
                findings = tuple(replace(it, box=box(it.span)) for it in verdict.findings)
                unchecked = tuple(replace(it, box=it.span and box(it.span)) for it in verdict.unchecked)
                verdicts.append(replace(verdict, findings=findings, unchecked=unchecked))
        unread = (Unchecked("unread", box=box, action=self._policy.unchecked) for box in reading.unread)
        return replace(whole := joined(verdicts), unchecked=(*whole.unchecked, *unread))

    def _cleaned(self, copy: RedactedCopy, verdict: Verdict, reader: Reader) -> bytes:
        """Cover the findings until the encoded copy reads clean, and return its bytes."""
        if not verdict.findings:
            return copy.encode()
        for attempt in range(ATTEMPTS):
            copy.cover([finding.box for finding in verdict.findings if finding.box], attempt)
            verdict = self._scan(open_image(Image.open(io.BytesIO(contents := copy.encode()))), reader)
            if verdict.verdict == "clean":
                return contents
        raise GlyphsafeError(verdict.error or "The covered words are still readable, so no copy was made.")


def _write_new(path: Path, contents: bytes) -> None:
    """Write a file, but refuse to replace a different one, which may be somebody's original."""
    if not path.exists():
        write_bytes(path, contents)
    elif path.read_bytes() != contents:
        raise GlyphsafeError(f"{path} exists already, and was left alone: redact into an empty folder.")


def _error_message(work: str, error: Exception) -> str:
    return str(error) if isinstance(error, GlyphsafeError) else f"{work} failed: {first_line(error)}"
