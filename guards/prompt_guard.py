"""Make a prompt fit the policy, or refuse it."""

import re

from ..core.errors import Blocked, GlyphsafeError
from ..detector.detector import Detector
from ..detector.verdict import Finding, Verdict
from .emphasis import Reading, readings, swapped

ROUNDS = 3  # a swap can uncover another word
MAX_CHARACTERS = 100_000
QUOTED = re.compile('["\u201c]([^"\u201c\u201d]*)["\u201d]')


def check_prompt(prompt: str, detector: Detector) -> tuple[Reading, Verdict]:
    """Return the first flagged reading, or else the first, with its verdict. Raise if the check failed."""
    if len(prompt) > MAX_CHARACTERS:
        raise GlyphsafeError(f"The prompt is over the limit of {MAX_CHARACTERS:,} characters.")
    checked = [(reading, detector.check(reading.text)) for reading in readings(prompt)]
    if fault := next((verdict.error for _, verdict in checked if verdict.error), None):
        raise GlyphsafeError(f"The prompt could not be checked. {fault}")
    return next((pair for pair in checked if pair[1].findings), checked[0])


def guard_prompt(prompt: str, detector: Detector, replacement: str | None) -> tuple[str, Verdict]:
    """Return a prompt that checks clean, and the verdict on the one that was given.

    Raise Blocked if there is no `replacement`, or if swapping it in does not make the prompt clean.
    """
    reading, first = check_prompt(prompt, detector)
    verdict = first
    for _ in range(ROUNDS):
        if replacement is None or not (words := [f for f in verdict.findings if _is_a_word(f, reading.text)]):
            break
        swaps = {f.span: _cased(replacement.strip(), reading.text[slice(*f.span)]) for f in words}
        prompt = swapped(prompt, reading, swaps)
        reading, verdict = check_prompt(prompt, detector)
    if verdict.findings:
        why = "" if replacement is None else ", as no swap makes it clean"
        raise Blocked(f"Prompt Guard rejected the prompt{why}. It was {first.as_text()}")
    return prompt, first


def _is_a_word(finding: Finding, text: str) -> bool:
    """Tell whether a finding may be swapped. Swapping an unquoted passage would throw the scene away."""
    start, end = finding.span
    quoted = any(match.start(1) <= start and end <= match.end(1) for match in QUOTED.finditer(text))
    return finding.reason != "classifier" or " " not in finding.word or quoted


def _cased(replacement: str, word: str) -> str:
    if word.isupper():
        return replacement.upper()
    return replacement[:1].upper() + replacement[1:] if word[:1].isupper() else replacement
