"""The prompt guard swaps or rejects blocked words, and decides when a prompt needs the adapter."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..adapters.header import Header
from ..core.errors import Blocked, GlyphsafeError
from ..core.text import digest, split_words
from ..detector.detector import Detector
from ..detector.policy import Policy
from ..detector.prompts.lettering import QUOTED
from ..detector.prompts.syntax import WEIGHT, parse
from ..detector.text.match import matcher
from ..detector.verdict import Finding, Verdict, has_failed, in_brief

ROUNDS = 3  # a swap can uncover another word
GONE = "\0"  # marks a character that a swap removed
# Brackets that a swap has emptied. They are removed, or ComfyUI would read their weight as text.
EMPTIED = re.compile(rf"(?<!\\)\({GONE}+(?:{WEIGHT})?\)", re.IGNORECASE)
MAX_NESTING = 5  # of such brackets
MAX_PHRASE = 4  # words, in a phrase that is looked up in the adapter's header


def check_prompt(prompt: str, detector: Detector, resolved: bool = False) -> Verdict:
    """Return the verdict on a prompt, and raise if the check failed."""
    verdict = detector.check_whole(prompt, resolved)
    if has_failed(verdict):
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
        prompt = _swapped(prompt, blocked, replacement.strip())
        verdict = check_prompt(prompt, detector, resolved)
    if verdict.action == "block":
        why = "" if replacement is None else ", because swapping words did not make it clean"
        raise Blocked(f"Prompt Guard rejected the prompt{why}. It was {in_brief(first)}", verdict=first)
    return prompt, first


def _swapped(prompt: str, findings: Sequence[Finding], replacement: str) -> str:
    """Replace each finding's letters, and keep any prompt syntax that stands between them."""
    letters, taken = list(prompt), set[int]()
    for places in sorted((finding._swappable for finding in findings), key=len, reverse=True):
        if taken.isdisjoint(places):
            taken.update(places)
            for place in places:
                letters[place] = GONE
            letters[places[0]] = _cased(replacement, "".join(prompt[place] for place in places)) or GONE
    result = "".join(letters)
    for _ in range(MAX_NESTING):
        result = EMPTIED.sub(GONE, result)
    return result.replace(GONE, "")


def _cased(replacement: str, word: str) -> str:
    if word.isupper():
        return replacement.upper()
    return replacement[:1].upper() + replacement[1:] if word[:1].isupper() else replacement


def strict_policy(policy: Policy) -> Policy:
    """Return the policy that "in doubt" checks with. An adapter stops its words whatever their category."""
    return replace(policy, level="strict", categories=())


def reason_for_doubt(
    prompt: str, policy: Policy | None, detector: Callable[[Policy], Detector], header: Header
) -> str | None:
    """Return why the prompt might ask for offensive text, or None if it is clearly harmless.

    This errs towards doubt, since a false positive only means that the adapter is applied.
    """
    strict = strict_policy(policy or Policy())
    if not prompt.strip():
        return "the prompt is empty, so it may not be the one that is drawn"
    if "embedding:" in prompt:
        return "an embedding cannot be read"
    try:
        verdict = check_prompt(prompt, detector(strict))
    except GlyphsafeError as error:
        return str(error).rstrip(".")
    if verdict.verdict != "clean":
        return f"at the strict level, the prompt is {in_brief(verdict)}"
    trained = set(header.offensive_digests)
    parsed = parse(prompt)
    for expansion in filter(None, (*parsed.expansions, parsed.literal)):  # diffusers draws comments too
        words = split_words(expansion.text)
        runs = (words[at : at + size] for at in range(len(words)) for size in range(1, MAX_PHRASE + 1))
        if any(digest("".join(run)) in trained for run in runs):
            return "the adapter was trained against one of its words"
        quoted = QUOTED.findall(expansion.text)
        for match in (matcher(strict)("".join(quotation)) for quotation in quoted):
            known = match.ordinary | match.settled
            if any(at not in known and not word.text.isdigit() for at, word in enumerate(match.words)):
                return "a quoted word is not a common word"
    return None
