"""Split a text into the clauses and sentences that the classifiers score."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .match import BREAK, Match
from .tokens import FULL_STOP

MAX_WORDS, OVERLAP = 32, 4  # words
MAX_LETTERS = 40
PRONOUN = re.compile(r"(?:they|them|their|those|these|you|your|he|him|she|her)\b")


class Passage(NamedTuple):
    run: Sequence[int]  # indices into the match's words
    text: str


def clauses(match: Match) -> list[Passage]:
    """Return each sentence and quotation, for the toxicity classifier, without the listed words."""
    runs = ([at for at in run if at not in match.settled] for run in _runs(match, BREAK))
    return [_passage(match, run) for run in runs if _has_words(match, set(run) - match.identities)]


def sentences(match: Match) -> list[Passage]:
    """Return each whole sentence, for the hate model, and each pair in which the second has a pronoun.

    Hate depends on context, such as who "they" are or what is said about a quotation. So the only words
    left out are those that the policy has already blocked or allowed.
    """
    runs = [[at for at in run if at not in match.ruled] for run in _runs(match, FULL_STOP)]
    pairs = [
        left + right
        for left, right in pairwise(runs)
        if left
        and len(left + right) <= MAX_WORDS
        and any(PRONOUN.match(match.words[at].text) for at in right)
    ]
    return [_passage(match, run) for run in (*runs, *pairs) if len(run) > 1 and _has_words(match, set(run))]


def _passage(match: Match, run: Sequence[int]) -> Passage:
    return Passage(run, " ".join(match.words[at].text[:MAX_LETTERS].lower() for at in run))


def _has_words(match: Match, places: set[int]) -> bool:
    return any(match.words[at].text.isalpha() for at in places)


def _runs(match: Match, ending: re.Pattern[str]) -> Iterator[range]:
    """Yield the word indices between one `ending` and the next. A long run comes in overlapping parts."""
    cuts = [
        at
        for at, (left, right) in enumerate(pairwise(match.words), 1)
        if left.end < right.start and ending.search(match.upright.text, left.end, right.start)
    ]
    for start, end in pairwise((0, *cuts, len(match.words))):
        for first in range(start, max(end - OVERLAP, start + 1), MAX_WORDS - OVERLAP):
            yield range(first, min(first + MAX_WORDS, end))
