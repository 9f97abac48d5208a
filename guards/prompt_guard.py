"""Make a prompt fit the policy, or refuse it."""

import re
from collections.abc import Sequence

from ..core.errors import Blocked, GlyphsafeError
from ..detector.detector import Detector
from ..detector.prompts.syntax import WEIGHT
from ..detector.verdict import Finding, Verdict, in_brief

ROUNDS = 3  # a swap can uncover another word
GONE = "\0"  # stands for a letter that a swap took out
# ComfyUI would read the weight of an emptied pair of brackets as text.
EMPTIED = re.compile(rf"(?<!\\)\({GONE}+(?:{WEIGHT})?\)", re.IGNORECASE)
DEEPEST = 5  # such pairs, one in another


def check_prompt(prompt: str, detector: Detector, resolved: bool = False) -> Verdict:
    """Return the verdict on a prompt, and raise if the check failed."""
    verdict = detector.check_whole(prompt, resolved)
    if verdict.error:
        raise GlyphsafeError(f"The prompt could not be checked. {verdict.error}")
    return verdict


def guard_prompt(
    prompt: str, detector: Detector, replacement: str | None, resolved: bool = False
) -> tuple[str, Verdict]:
    """Return a prompt that the policy does not block, and the verdict on the one that was given.

    Raise Blocked if there is no `replacement`, or if swapping it in does not get the prompt through.
    `resolved` is as for `Detector.check_whole`.
    """
    first = verdict = check_prompt(prompt, detector, resolved)
    for _ in range(ROUNDS):
        blocked = [finding for finding in verdict.findings if finding.action == "block"]
        if replacement is None or not blocked or not all(finding._swappable for finding in blocked):
            break
        prompt = swapped(prompt, blocked, replacement.strip())
        verdict = check_prompt(prompt, detector, resolved)
    if verdict.action == "block":
        why = "" if replacement is None else ", as no swap makes it clean"
        raise Blocked(f"Prompt Guard rejected the prompt{why}. It was {in_brief(first)}", verdict=first)
    return prompt, first


def swapped(prompt: str, findings: Sequence[Finding], replacement: str) -> str:
    """Put the replacement in the place of each finding's letters, and keep the syntax between them."""
    letters, taken = list(prompt), set[int]()
    for places in sorted((finding._swappable for finding in findings), key=len, reverse=True):
        if taken.isdisjoint(places):
            taken.update(places)
            for place in places:
                letters[place] = GONE
            letters[places[0]] = _cased(replacement, "".join(prompt[place] for place in places)) or GONE
    result = "".join(letters)
    for _ in range(DEEPEST):
        result = EMPTIED.sub(GONE, result)
    return result.replace(GONE, "")


def _cased(replacement: str, word: str) -> str:
    if word.isupper():
        return replacement.upper()
    return replacement[:1].upper() + replacement[1:] if word[:1].isupper() else replacement
