"""Test a policy on a user's own labelled texts and prompts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import GlyphsafeError
from ..core.text_files import read_text
from .detector import Detector
from .policy import ACTIONS
from .verdict import UNCHECKED, Verdict

MAX_BYTES = 50_000_000
FORM = 'such as {"text": "hello", "want": "allow"}'


@dataclass(frozen=True)
class Case:
    line: int
    text: str
    want: str  # an action
    is_prompt: bool
    kind: str  # the user's own name for a group of cases


@dataclass(frozen=True)
class CaseResult:
    case: Case
    verdict: Verdict

    @property
    def fault(self) -> str | None:
        """Return "miss" if the action was milder than wanted, "false alarm" if harsher, or "error"."""
        if self.verdict.error and self.verdict.error not in UNCHECKED.values():
            return "error"
        excess = ACTIONS.index(self.verdict.action) - ACTIONS.index(self.case.want)
        return None if not excess else "false alarm" if excess > 0 else "miss"


def read_cases(path: Path) -> list[Case]:
    cases = []
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):
        try:
            if line.strip() and not line.lstrip().startswith(("#", "//")):
                cases.append(_case(number, line))
        except GlyphsafeError as error:
            raise GlyphsafeError(f"{path}, line {number} {error}") from None
    if not cases:
        raise GlyphsafeError(f"{path} has no cases: write one per line, {FORM}.")
    return cases


def run_cases(detector: Detector, cases: list[Case]) -> Iterator[CaseResult]:
    texts = detector.check_all(case.text for case in cases if not case.is_prompt)
    for case in cases:
        yield CaseResult(case, detector.check_prompt(case.text) if case.is_prompt else next(texts))


def _case(number: int, line: str) -> Case:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise GlyphsafeError(f"is not a JSON object: write one per line, {FORM}.")
    row = {name.strip().lower(): value for name, value in given.items()}
    want, read_as = str(row.get("want", "")).strip().lower(), str(row.get("as", "text")).strip().lower()
    if not isinstance(row.get("text"), str):
        raise GlyphsafeError('needs a string as its "text".')
    if want not in ACTIONS:
        raise GlyphsafeError(f'needs one of {", ".join(ACTIONS)} as its "want".')
    if read_as not in ("text", "prompt"):
        raise GlyphsafeError('needs text or prompt as its "as".')
    kind = str(row.get("kind") or "other").strip().lower()
    return Case(number, row["text"], want, read_as == "prompt", kind)
