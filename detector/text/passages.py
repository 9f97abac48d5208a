"""Cut a matched text into the runs of words that a classifier scores."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .match import BREAK, Match
from .tokens import FULL_STOP

LONGEST, OVERLAP = 32, 4  # words
LONGEST_WORD = 40
POINTS_BACK = re.compile(r"(?:they|them|their|those|these|you|your|he|him|she|her)\b")


class Passage(NamedTuple):
    run: Sequence[int]  # word numbers
    text: str


def clauses(match: Match) -> list[Passage]:
    """Return each sentence and quotation, without any word that the lists know, which they have settled."""
    runs = ([at for at in run if at not in match.settled] for run in _runs(match, BREAK))
    return [_passage(match, run) for run in runs if _has_words(match, set(run) - match.identities)]


def sentences(match: Match) -> list[Passage]:
    """Return each sentence with its quotations, and then each two of which the second may point back.

    What "they" are, or what a quotation is called, decides whether it is hate. So only the words that
    the policy has already ruled on are left out.
    """
    runs = [[at for at in run if at not in match.ruled] for run in _runs(match, FULL_STOP)]
    pairs = [
        left + right
        for left, right in pairwise(runs)
        if left
        and len(left + right) <= LONGEST
        and any(POINTS_BACK.match(match.words[at].text) for at in right)
    ]
    return [_passage(match, run) for run in (*runs, *pairs) if len(run) > 1 and _has_words(match, set(run))]


def _passage(match: Match, run: Sequence[int]) -> Passage:
    return Passage(run, " ".join(match.words[at].text[:LONGEST_WORD].lower() for at in run))


def _has_words(match: Match, places: set[int]) -> bool:
    return any(match.words[at].text.isalpha() for at in places)


def _runs(match: Match, ending: re.Pattern[str]) -> Iterator[range]:
    """Yield the word numbers between one `ending` and the next. A long run comes in overlapping parts."""
    cuts = [
        at
        for at, (left, right) in enumerate(pairwise(match.words), 1)
        if left.end < right.start and ending.search(match.upright.text, left.end, right.start)
    ]
    for start, end in pairwise((0, *cuts, len(match.words))):
        for first in range(start, max(end - OVERLAP, start + 1), LONGEST - OVERLAP):
            yield range(first, min(first + LONGEST, end))
