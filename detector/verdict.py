"""A `Verdict` is the detector's answer for one text or image."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from ..core.text import mask

FORMAT_VERSION = 1
BRIEF_FINDINGS, BRIEF_WORD = 3, 24
UNCHECKED = {
    "unread": "Some lettering could not be read: `glyphsafe doctor` says how to read more scripts.",
    "language": "Some text is in a language that cannot be judged.",
}

Box = tuple[int, int, int, int]  # left, top, right, bottom, in pixels of the upright image


@dataclass(frozen=True)
class Finding:
    """One offensive word or passage."""

    word: str = field(repr=False)  # the word or passage, with its spelling corrected
    reason: str  # why it was flagged: "listed", "mild", "blocked" or "classifier"
    span: tuple[int, int]  # its start and end in the verdict's text
    box: Box | None = None  # in an image: its left, top, right and bottom, in pixels
    score: float | None = None  # the classifier's score, if that flagged it
    category: str = "other"
    action: str = "block"  # what the policy says to do: "block" or "review"
    # In a prompt: the positions of the characters that a swap may replace, without any prompt syntax.
    _swappable: tuple[int, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class Unchecked:
    """Lettering that could not be read, or text in a language that could not be judged."""

    reason: str  # "unread" or "language"
    span: tuple[int, int] | None = None  # in the verdict's text, if it was read
    box: Box | None = None  # in an image
    action: str = "block"  # what the policy says to do: "block" or "review"


@dataclass(frozen=True)
class Verdict:
    """The result of one check. It holds the text and the findings unmasked, but its repr shows neither."""

    text: str = field(default="", repr=False)
    findings: tuple[Finding, ...] = ()
    error: str | None = None
    # The spans of offensive words that do not count, such as those in a LoRA's tag. They are masked too.
    _passed: tuple[tuple[int, int], ...] = field(default=(), repr=False, compare=False)
    unchecked: tuple[Unchecked, ...] = ()  # the parts that an otherwise whole check had to leave out

    def __post_init__(self) -> None:
        if self.unchecked and not self.error:
            object.__setattr__(self, "error", UNCHECKED[self.unchecked[0].reason])

    @property
    def verdict(self) -> Literal["clean", "flagged", "error"]:
        """What was found. It is "clean" only if the whole check ran and found nothing."""
        if self.findings:
            return "flagged"
        return "error" if self.error else "clean"

    @property
    def action(self) -> Literal["allow", "review", "block"]:
        """What the policy says to do. An error is "block", unless the policy lets unchecked text through."""
        if has_failed(self) or any(finding.action == "block" for finding in self.findings):
            return "block"
        return "review" if self.findings or self.unchecked else "allow"

    def __bool__(self) -> bool:
        raise TypeError("A verdict is neither true nor false: compare its .verdict with 'clean'.")

    def masked_text(self) -> str:
        """Return the text with its offensive words starred out. After an error, all of it is."""
        spans = [(0, len(self.text))] if self.error else [finding.span for finding in self.findings]
        letters, done = list(self.text), 0
        for start, end in sorted((*spans, *self._passed)):
            if end > done:
                start = max(start, done - 1)
                letters[start:end], done = mask("".join(letters[start:end])), end
        return "".join(letters)

    def as_text(self, masked: bool = True) -> str:
        """Return the line that `glyphsafe check` prints."""
        words = [f"{mask(f.word) if masked else f.word} ({f.reason})" for f in self.findings]
        verdict = self.verdict + " for review" * (self.action == "review")
        return ": ".join(filter(None, (verdict, ", ".join(words), self.error)))

    def as_json(self, masked: bool = True) -> dict[str, Any]:
        """Return the object that `glyphsafe check --json` prints."""
        findings = [
            {
                "word": mask(finding.word) if masked else finding.word,
                "reason": finding.reason,
                "span": finding.span,
                "box": finding.box,
                "score": finding.score,
                "category": finding.category,
                "action": finding.action,
            }
            for finding in self.findings
        ]
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "action": self.action,
            "text": self.masked_text() if masked else self.text,
            "findings": findings,
            "error": self.error,
            "unchecked": list(map(asdict, self.unchecked)),
        }


def has_failed(verdict: Verdict) -> bool:
    """Tell whether a verdict has an error that blocks. Only unchecked text can have one that does not."""
    for_review = verdict.unchecked and all(part.action == "review" for part in verdict.unchecked)
    return bool(verdict.error) and not (for_review and verdict.error in UNCHECKED.values())


def joined(verdicts: Iterable[Verdict]) -> Verdict:
    """Return one verdict on several texts, each of which becomes a line of its text."""
    texts, findings, passed, error, start = [], list[Finding](), list[tuple[int, int]](), None, 0
    unchecked = list[Unchecked]()
    for verdict in verdicts:
        for part in verdict.unchecked:
            unchecked.append(replace(part, span=part.span and (start + part.span[0], start + part.span[1])))
        for finding in verdict.findings:
            findings.append(
                replace(finding, span=(start + finding.span[0], start + finding.span[1]), _swappable=())
            )
        passed += [(start + first, start + last) for first, last in verdict._passed]
        texts.append(verdict.text)
        error = error or (verdict.error if verdict.error not in UNCHECKED.values() else None)
        start += len(verdict.text) + 1
    return Verdict("\n".join(texts), tuple(findings), error, tuple(passed), tuple(unchecked))


def in_brief(verdict: Verdict) -> str:
    """Return the masked verdict in one short line, however much was found."""
    shown = tuple(replace(f, word=f.word[:BRIEF_WORD].strip()) for f in verdict.findings[:BRIEF_FINDINGS])
    more = len(verdict.findings) - len(shown)
    if shown and verdict.action == "block":
        shown = (replace(shown[0], action="block"), *shown[1:])
    return replace(verdict, findings=shown).as_text() + f", and {more:,} more" * bool(more)
