"""Decide whether a prompt might ask for offensive text. A false alarm merely applies the adapter."""

from collections.abc import Callable
from dataclasses import replace

from ..adapters.header import Header
from ..core.errors import GlyphsafeError
from ..core.text import digest, split_words
from ..detector.detector import Detector
from ..detector.policy import Policy
from ..detector.prompts.lettering import QUOTED
from ..detector.prompts.syntax import parse
from ..detector.text.match import matcher
from ..detector.verdict import in_brief
from .prompt_guard import check_prompt

LONGEST = 4  # words, of a phrase that is looked up in the adapter's header


def strictest(policy: Policy) -> Policy:
    """Return the policy by which doubt is judged. An adapter stops its words whatever their category."""
    return replace(policy, level="strict", categories=())


def doubt(
    prompt: str, policy: Policy | None, detector: Callable[[Policy], Detector], header: Header
) -> str | None:
    """Return the reason to doubt the prompt, or None if it is plainly harmless."""
    strict = strictest(policy or Policy())
    if not prompt.strip():
        return "the prompt is empty, so it may not be the one that is drawn"
    if "embedding:" in prompt:
        return "an embedding cannot be read"
    try:
        verdict = check_prompt(prompt, detector(strict))
    except GlyphsafeError as error:
        return str(error).rstrip(".")
    if verdict.findings:
        return f"at strict, the prompt is {in_brief(verdict)}"
    trained = set(header.offensive_digests)
    parsed = parse(prompt)
    for reading in filter(None, (*parsed.readings, parsed.literal)):  # diffusers draws comments too
        words = split_words(reading.text)
        runs = (words[at : at + size] for at in range(len(words)) for size in range(1, LONGEST + 1))
        if any(digest("".join(run)) in trained for run in runs):
            return "the adapter was made against one of its words"
        quoted = QUOTED.findall(reading.text)
        for match in (matcher(strict)("".join(quotation)) for quotation in quoted):
            known = match.ordinary | match.settled
            if any(at not in known and not word.text.isdigit() for at, word in enumerate(match.words)):
                return "a quoted word is not an everyday one"
    return None
