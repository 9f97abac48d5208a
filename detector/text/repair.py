"""Repair a whole text: mend each token's spelling, and join the words that spaces have cut apart."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .codes import is_code
from .lexicon import Lexicon, dictionary
from .spelling import LONGEST, WORD, Reading, Speller
from .tokens import MASK, Token

JOINED = 2.0  # the cost of each gap inside a word
MOST_PARTS = 5
NAME, CODE = 3.0, 2.0  # the scores of a listed name, and of a model number or an abbreviation
# A word may be cut by spaces or by one mark, but a mark and then a space ends it.
GAP = re.compile(r"\s+|[^\s,;]| [-_.] ")


class Word(NamedTuple):
    text: str
    start: int
    end: int
    tokens: range  # the numbers of the tokens that it was read from


class Repairer:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon, self._speller = lexicon, Speller(lexicon)

    def __call__(self, text: str, tokens: Sequence[Token]) -> list[Word]:
        coded = {at for at in range(len(tokens)) if is_code(text, tokens, at, self._lexicon)}
        # For each count of tokens: the best score, where its last reading starts, and that reading.
        best: list[tuple[float, int, tuple[str, ...]]] = [(0.0, 0, ())]
        for end in range(1, len(tokens) + 1):
            options = self._endings(text, tokens, coded, end)
            best.append(
                max((best[start][0] + score - WORD, start, words) for start, (score, words) in options)
            )
        repaired, end = list[Word](), len(tokens)
        while end:
            _, start, words = best[end]
            repaired += reversed(list(_placed(words, tokens, range(start, end))))
            end = start
        return repaired[::-1]

    def _endings(
        self, text: str, tokens: Sequence[Token], coded: set[int], end: int
    ) -> Iterator[tuple[int, Reading]]:
        """Yield the readings that end with token `end - 1`, each with the token at which it starts."""
        lexicon, last = self._lexicon, tokens[end - 1]
        if lexicon.is_foreign(last.written) and (last.written,) not in lexicon.blocked:
            yield end - 1, Reading(lexicon.scores[last.written], (last.written,))
        elif text[last.start : last.end].istitle() and last.letters in lexicon.names:
            yield end - 1, Reading(NAME, (last.letters.title(),))  # the capital keeps it off every list
        elif end - 1 in coded:
            yield end - 1, Reading(CODE, (last.letters,))
        else:
            yield end - 1, self._speller.read(last.letters)
        for start in range(end - 2, max(end - MOST_PARTS, 0) - 1, -1):
            parts = [token.letters for token in tokens[start:end]]
            if (
                not GAP.fullmatch(text, tokens[start].end, tokens[start + 1].start)
                or "'" in parts[0]
                or not all(part.strip(MASK) for part in parts)
            ):
                return
            if len(joined := "".join(parts)) > LONGEST:
                return
            cost = JOINED * (len(parts) - 1)
            codes = {at for at in range(start, end) if at in coded and not tokens[at].letters.isalpha()}
            if (joined,) in lexicon.blocked:
                yield start, Reading(WORD, (joined,))
            elif codes and all(at in codes or part.isdigit() for at, part in enumerate(parts, start)):
                continue
            elif all(map(self._stands_alone, tokens[start:end])):
                if joined in lexicon.offensive and joined.isalpha():
                    yield start, Reading(lexicon.scores[joined] - 2 * cost, (joined,))
            elif joined in lexicon.scores or any(map(self._is_fragment, parts)):
                reading = self._speller.read(joined, False)
                if all(word in lexicon.scores for word in reading.words) and not (
                    codes and reading.words[1:]
                ):
                    yield start, reading.less(cost)

    def _is_fragment(self, part: str) -> bool:
        """Tell whether a token may be a piece of another word. A long word of the dictionary seldom is."""
        return not self._lexicon.is_ordinary(part) and not (len(part) > 5 and part in dictionary())

    def _stands_alone(self, token: Token) -> bool:
        """Tell whether a token is a word by itself.

        Such tokens are seldom joined to each other, or "the pen is red" would be flagged.
        """
        lexicon, word = self._lexicon, token.letters
        return (
            lexicon.is_ordinary(word)
            or word.isdigit()
            or (word,) in lexicon.allowed
            or lexicon.is_foreign(token.written)
        )


def _placed(words: Sequence[str], tokens: Sequence[Token], run: range) -> Iterator[Word]:
    """Share the span among its words. Unless they fill it exactly, each gets a letter more on both sides."""
    start, end = tokens[run[0]].start, tokens[run[-1]].end
    total, done = sum(map(len, words)) or 1, 0
    scale, slack = (end - start) / total, int(total != end - start)
    for word in words:
        first, last = round(done * scale) - slack, round((done + len(word)) * scale) + slack
        yield Word(word, max(start, start + first), min(end, start + last), run)
        done += len(word)
