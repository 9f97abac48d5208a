"""Check a prompt: a listed word counts anywhere, and the classifier judges only the lettering."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from ...core.errors import GlyphsafeError
from ..text.classifier import Classifier
from ..text.match import Matcher
from ..verdict import Finding
from .lettering import Lettering, lettering
from .syntax import Parsed, Reading, parse, unescaped

GRAVE = ("hate", "threat")
MOST_LETTERING = 1000  # each costs a model's time
UNSEEN = "unseen"  # the action of a word in a LoRA's tag, which is masked but does not count


def prompt_findings(prompt: str, match: Matcher, classify: Classifier | None) -> Iterator[Finding]:
    """Yield each finding once, with its span in the prompt itself."""
    given = set[tuple[object, ...]]()
    for finding in chain(_all(parse(prompt), match, classify), _behind_escapes(prompt, match, classify)):
        if (identity := (finding.span, finding.category, finding.action == UNSEEN)) not in given:
            given.add(identity)
            yield finding


def _behind_escapes(prompt: str, match: Matcher, classify: Classifier | None) -> Iterator[Finding]:
    """A language model can read JSON's escapes, so the prompt is also checked with them decoded."""
    text, sources = unescaped(prompt) if "\\" in prompt else (prompt, [])
    for finding in _all(parse(text), match, classify) if text != prompt else ():
        span = sources[finding.span[0]].start, sources[finding.span[1] - 1].stop
        yield replace(
            finding, span=span, _swappable=tuple(at for place in finding._swappable for at in sources[place])
        )


def _all(parsed: Parsed, match: Matcher, classify: Classifier | None) -> Iterator[Finding]:
    drawn = [(reading, part) for reading in parsed.readings for part in lettering(reading.text)]
    for reading in parsed.readings:
        yield from _placed(match(reading.text).findings, reading, 0, parsed)
    if literal := parsed.literal:
        # diffusers knows no comments, tags or branches. It draws comments like any other text, and whatever
        # the rest asks to have written.
        asked = [part for part in lettering(literal.text) if part.asked]
        drawn += [(literal, part) for part in asked]
        drawn += [(comment, part) for comment in parsed.comments for part in lettering(comment.text)]
        written = {place for part in asked for place in range(part.start, part.end)}
        commented = {place for comment in parsed.comments for place in comment.places}
        for finding in match(literal.text).findings:
            counts = finding.span[0] in written or not commented.isdisjoint(
                literal.places[slice(*finding.span)]
            )
            action = finding.action if counts else UNSEEN
            yield from _placed([replace(finding, action=action)], literal, 0, parsed)
    if classify:
        yield from _classified(drawn, parsed, match, classify)


def _classified(
    drawn: list[tuple[Reading, Lettering]], parsed: Parsed, match: Matcher, classify: Classifier
) -> Iterator[Finding]:
    texts = [reading.text[part.start : part.end] for reading, part in drawn]
    if len(set(texts)) > MOST_LETTERING:
        raise GlyphsafeError(f"The prompt is over the limit of {MOST_LETTERING:,} different texts to draw.")
    matches = {text: match(text) for text in dict.fromkeys(texts)}
    if len(matches) > 1:
        classify.prepare(list(matches.values()))
    findings = {text: list(classify(matched)) for text, matched in matches.items()}
    for (reading, part), text in zip(drawn, texts, strict=True):
        counted = [f for f in findings[text] if part.asked or part.spoken or f.category in GRAVE]
        for finding in _placed(counted, reading, part.start, parsed):
            yield finding if part.asked else replace(finding, _swappable=())


def _placed(findings: Iterable[Finding], reading: Reading, offset: int, parsed: Parsed) -> Iterator[Finding]:
    for finding in findings:
        start, end = finding.span
        places = [place for place in reading.places[offset + start : offset + end] if place >= 0]
        # The letters outside a branch also belong to the other branches, which may be harmless.
        swappable = [place for place in places if place in parsed.chosen] or places
        yield replace(finding, span=(places[0], places[-1] + 1), _swappable=tuple(swappable))
