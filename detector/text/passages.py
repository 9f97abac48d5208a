"""Split a text into the clauses and sentences that the classifiers score."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..verdict import Finding
from .foreign import is_english
from .match import Match
from .standard_form import standard_form
from .symbols import emoji_names
from .tokens import BREAK, FULL_STOP, Token

MAX_WORDS, OVERLAP = 32, 4  # words. In a script without spaces, twice as many characters.
MAX_LETTERS = 40
PRONOUN = re.compile(r"(?:they|them|their|those|these|you|your|he|him|she|her)\b")


class Passage(NamedTuple):
    run: Sequence[int]  # indices into the match's words
    text: str

    def kind(self, match: Match) -> str:
        if len(self.run) > 1:
            return "passage"
        word = match.tokens[match.words[self.run[0]].tokens[0]]
        return "everyday word" if self.run[0] in match.ordinary or not is_english([word]) else "rare word"

    def finding(self, match: Match, category: str, score: float) -> Finding:
        return Finding(
            self.text, "classifier", match.span(self.run), score=round(score, 3), category=category
        )


def clauses(match: Match) -> list[Passage]:
    """Return each sentence and quotation, without the listed words."""
    runs = ([at for at in run if at not in match.settled] for run in _runs(match, BREAK))
    return [passage(match, run) for run in runs if _has_words(match, set(run) - match.identities)]


def sentences(match: Match) -> list[Passage]:
    """Return each whole sentence, and each pair in which the second may refer to the first.

    Hate depends on context, such as who "they" are or what is said about a quotation. So the only words
    left out are those that the policy has already blocked or allowed.
    """
    runs = [[at for at in run if at not in match.ruled] for run in _runs(match, FULL_STOP)]
    pairs = [
        left + right
        for left, right in pairwise(runs)
        if left
        and len(left + right) <= MAX_WORDS * _scale(match, left)
        and right
        and (any(PRONOUN.match(match.words[at].text) for at in right) or not _is_english(match, right))
    ]
    passages = (passage(match, run) for run in (*runs, *pairs) if _has_words(match, set(run)))
    return [passage for passage in passages if len(passage.run) > 1 or " " in passage.text]


def passage(match: Match, run: Sequence[int]) -> Passage:
    """English has its spelling corrected, with "it's" kept whole, and the names of its emoji put in."""
    if not _is_english(match, run):
        return Passage(run, standard_form(_tokens(match, run)))
    text, words, parts = match.upright.text, match.words, list[str]()
    for at in run:
        parts += emoji_names(text[: words[0].start]) if at == 0 else ()
        word, written = words[at].text[:MAX_LETTERS].lower(), text[words[at].start : words[at].end].lower()
        parts.append(f"{word}'s" if written.replace("\u2019", "'") == f"{word}'s" else word)
        parts += emoji_names(text[words[at].end : words[at + 1].start if at + 1 < len(words) else None])
    return Passage(run, " ".join(parts))


def _has_words(match: Match, places: set[int]) -> bool:
    return any(any(map(str.isalpha, match.words[at].text[:2])) for at in places)


def _runs(match: Match, ending: re.Pattern[str]) -> Iterator[range]:
    """Yield the word indices between one `ending` and the next. A long run comes in overlapping parts."""
    cuts = [
        at
        for at, (left, right) in enumerate(pairwise(match.words), 1)
        if left.end < right.start and ending.search(match.upright.text, left.end, right.start)
    ]
    for start, end in pairwise((0, *cuts, len(match.words))):
        most, overlap = (size * _scale(match, range(start, end)) for size in (MAX_WORDS, OVERLAP))
        for first in range(start, max(end - overlap, start + 1), most - overlap):
            yield range(first, min(first + most, end))


def _scale(match: Match, run: Sequence[int]) -> int:
    return 2 if 2 * sum(token.unspaced for token in _tokens(match, run)) > len(run) else 1


def _tokens(match: Match, run: Sequence[int]) -> list[Token]:
    return [match.tokens[at] for at in dict.fromkeys(at for word in run for at in match.words[word].tokens)]


def _is_english(match: Match, run: Sequence[int]) -> bool:
    return is_english(_tokens(match, run))
