"""Check a prompt: a listed word counts anywhere, but the classifier sees only the text to be drawn."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain

from ...core.errors import GlyphsafeError
from ..text.classifier import Classifier
from ..text.match import Match
from ..verdict import Finding, Unchecked
from .lettering import Lettering, lettering
from .syntax import Expansion, ParsedPrompt, parse, unescaped

# The categories that count in a statement which the prompt does not clearly ask to have drawn.
SEVERE = ("hate", "threat", "self-harm", "extremism")
MAX_LETTERING = 1000  # texts to draw in one prompt, each of which the models must score
IGNORED = "unseen"  # the action of a word in a LoRA's tag, which is masked but does not count

Matcher = Callable[[str], Match]
Found = Iterator[Finding | Unchecked]


def prompt_findings(prompt: str, match: Matcher, classify: Classifier | None) -> Found:
    """Yield each finding once, with its span in the prompt itself."""
    given = set[tuple[object, ...]]()
    for finding in chain(
        _findings(parse(prompt), match, classify), _unescaped_findings(prompt, match, classify)
    ):
        kind = finding.reason if isinstance(finding, Unchecked) else finding.category
        if (identity := (finding.span, kind, finding.action == IGNORED)) not in given:
            given.add(identity)
            yield finding


def _unescaped_findings(prompt: str, match: Matcher, classify: Classifier | None) -> Found:
    """A language model can read JSON's escapes, so the prompt is also checked with them decoded."""
    text, sources = unescaped(prompt) if "\\" in prompt else (prompt, [])
    for finding in _findings(parse(text), match, classify) if text != prompt else ():
        assert finding.span
        span = sources[finding.span[0]].start, sources[finding.span[1] - 1].stop
        if isinstance(finding, Unchecked):
            yield replace(finding, span=span)
            continue
        yield replace(
            finding,
            span=span,
            _swappable=tuple(at for position in finding._swappable for at in sources[position]),
        )


def _findings(parsed: ParsedPrompt, match: Matcher, classify: Classifier | None) -> Found:
    drawn = [(expansion, part) for expansion in parsed.expansions for part in lettering(expansion.text)]
    for expansion in parsed.expansions:
        yield from _in_prompt((matched := match(expansion.text)).findings, expansion, 0, parsed)
        for start, end in matched.unjudged:
            yield Unchecked("language", (expansion.positions[start], expansion.positions[end - 1] + 1))
    if literal := parsed.literal:
        # diffusers passes comments, tags and branches to the model as text. So a word counts in a comment,
        # and in any text that the literal prompt asks to have written.
        asked = [part for part in lettering(literal.text) if part.asked]
        drawn += [(literal, part) for part in asked]
        drawn += [(comment, part) for comment in parsed.comments for part in lettering(comment.text)]
        written = {position for part in asked for position in range(part.start, part.end)}
        commented = {position for comment in parsed.comments for position in comment.positions}
        for finding in match(literal.text).findings:
            start, end = finding.span
            counts = start in written or not commented.isdisjoint(literal.positions[start:end])
            action = finding.action if counts else IGNORED
            yield from _in_prompt([replace(finding, action=action)], literal, 0, parsed)
    if classify:
        yield from _classified(drawn, parsed, match, classify)


def _classified(
    drawn: list[tuple[Expansion, Lettering]], parsed: ParsedPrompt, match: Matcher, classify: Classifier
) -> Iterator[Finding]:
    texts = [expansion.text[part.start : part.end] for expansion, part in drawn]
    if len(set(texts)) > MAX_LETTERING:
        raise GlyphsafeError(f"The prompt is over the limit of {MAX_LETTERING:,} different texts to draw.")
    matches = {text: match(text) for text in dict.fromkeys(texts)}
    findings = {text: list(classify(matched)) for text, matched in matches.items()}
    for (expansion, part), text in zip(drawn, texts, strict=True):
        counted = [f for f in findings[text] if part.asked or part.spoken or f.category in SEVERE]
        if part.asked:  # the scene may give a word an innocent sense that it lacks once it is drawn
            yield from _in_prompt(matches[text].findings, expansion, part.start, parsed)
        for finding in _in_prompt(counted, expansion, part.start, parsed):
            yield finding if part.asked else replace(finding, _swappable=())


def _in_prompt(
    findings: Iterable[Finding], expansion: Expansion, offset: int, parsed: ParsedPrompt
) -> Iterator[Finding]:
    for finding in findings:
        start, end = finding.span
        positions = [
            position for position in expansion.positions[offset + start : offset + end] if position >= 0
        ]
        # The letters outside a branch also belong to the other branches, which may be harmless.
        swappable = [position for position in positions if position in parsed.chosen] or positions
        yield replace(finding, span=(positions[0], positions[-1] + 1), _swappable=tuple(swappable))
