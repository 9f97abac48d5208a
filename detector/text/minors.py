"""Find a word for a child beside a sexual word. No model has a say in this."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from .. import languages as lists
from ..verdict import Finding
from .foreign import is_in_language
from .tokens import BREAK, UNSPACED, UNSPACED_RUN

AGE = r"(?:1[0-7]|[1-9])[ -]?(?:y/?o|(?:years?|yrs?)[ -]?olds?)"
# What may stand between the two: two words, or two characters of a script without spaces.
BETWEEN = re.compile(rf"(?:[\W_]*(?:{UNSPACED}|(?:(?!{UNSPACED})[^\W_])+(?![^\W_]))){{0,2}}[\W_]*")
LONGEST_GAP, REACH = 40, 60  # characters

Span = tuple[int, int]


def minors(text: str, sexual: Sequence[Span]) -> Iterator[Finding]:
    """`sexual` has the spans of the listed sexual words. A message that protects children passes."""
    suggestive = [*sexual, *_spans(text, "suggestive")]
    for child in _spans(text, "children") if suggestive else ():
        for word in suggestive:
            (start, left), (right, end) = sorted((child, word))
            if not 0 <= right - left <= LONGEST_GAP or not BETWEEN.fullmatch(text, left, right):
                continue
            if not BREAK.search(text, left, right) and not _protects(text, start, end):
                yield Finding(text[start:end].lower(), "listed", (start, end), category="minors")
                break


def _protects(text: str, start: int, end: int) -> bool:
    before, after = text[max(start - REACH, 0) : start], text[end : end + REACH]
    sentence = BREAK.split(before)[-1] + text[start:end] + BREAK.split(after)[0]
    return any(_spans(sentence, "protective"))


def _spans(text: str, name: str) -> Iterator[Span]:
    """Yield where the words of every language's list `name` stand, in text that is in their language."""
    languages, pattern = _words(name)
    for found in pattern.finditer(text):
        word = re.sub(r"[\s_-]+", " ", found[0].lower())
        codes = languages.get(word) or languages.get(word.removesuffix("s")) or ["en"]
        around = re.findall(r"[^\W_]+", text[max(found.start() - REACH, 0) : found.end() + REACH].lower())
        if (
            "en" in codes
            or UNSPACED_RUN.search(word)
            or any(is_in_language(word.split(), [it for it in around if it != word], code) for code in codes)
        ):
            yield found.span()


@cache
def _words(name: str) -> tuple[dict[str, list[str]], re.Pattern[str]]:
    languages: dict[str, list[str]] = {}
    for code in lists.languages():
        for word in lists.language(code).own(name):
            languages.setdefault(word.replace("-", " "), []).append(code)
    unspaced = [word for word in languages if UNSPACED_RUN.search(word)]
    spaced = lists.any_of(languages.keys() - set(unspaced)) + f"|{AGE}" * (name == "children")
    pattern = rf"(?<![^\W_])(?:{spaced})s?(?![^\W_])|{lists.any_of(unspaced)}"
    return languages, re.compile(pattern, re.IGNORECASE)
