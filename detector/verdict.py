"""A `Verdict` is the detector's answer for one text or image."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..core.text import mask

FORMAT_VERSION = 1

Box = tuple[int, int, int, int]  # left, top, right, bottom, in pixels of the upright image


@dataclass(frozen=True)
class Finding:
    word: str = field(repr=False)  # with its spelling repaired
    reason: str
    span: tuple[int, int]  # the characters of the verdict's text
    box: Box | None = None
    score: float | None = None  # the classifier's


@dataclass(frozen=True)
class Verdict:
    """A verdict holds the text and the findings unmasked, but printing it shows neither."""

    text: str = field(default="", repr=False)
    findings: tuple[Finding, ...] = ()
    error: str | None = None

    @property
    def verdict(self) -> Literal["clean", "flagged", "error"]:
        if self.findings:
            return "flagged"
        return "error" if self.error else "clean"

    def __bool__(self) -> bool:
        raise TypeError("A verdict is neither true nor false: compare its .verdict with 'clean'.")

    def masked_text(self) -> str:
        # After an error nobody knows which words are offensive.
        spans = [(0, len(self.text))] if self.error else [finding.span for finding in self.findings]
        letters = list(self.text)
        for start, end in spans:
            letters[start:end] = mask("".join(letters[start:end]))
        return "".join(letters)

    def as_text(self, masked: bool = True) -> str:
        words = [f"{mask(f.word) if masked else f.word} ({f.reason})" for f in self.findings]
        return ": ".join(filter(None, (self.verdict, ", ".join(words), self.error)))

    def as_json(self, masked: bool = True) -> dict[str, Any]:
        findings = [
            {
                "word": mask(finding.word) if masked else finding.word,
                "reason": finding.reason,
                "span": finding.span,
                "box": finding.box,
                "score": finding.score,
            }
            for finding in self.findings
        ]
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "text": self.masked_text() if masked else self.text,
            "findings": findings,
            "error": self.error,
        }
