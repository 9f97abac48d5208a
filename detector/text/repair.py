"""Correct a whole text: fix each token's spelling, and rejoin words that were split, as in "fu ck"."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .lexicon import ORDINARY, Lexicon, dictionary
from .spelling import MAX_LETTERS, WORD_COST, Candidate, Speller
from .tokens import MASK, Token

JOINED = 2.0  # the cost of each gap inside a word
MAX_PARTS = 5
NAME, CODE = 3.0, 2.0  # the scores of a listed name, and of a model number or an abbreviation
LINE_BREAK = re.compile(r"[-\u00ad\u2010]\s+")  # OCR gives a space for a line's end
# A word may be cut by spaces or by one mark, but any other mark and then a space ends it.
GAP = re.compile(rf"\s+|[^\s,;]| [-_.] |{LINE_BREAK.pattern}")

MODEL_NUMBER = re.compile(r"[a-z]\d{2,}|\d[a-z]")
# After one of these, any token with digits is a code.
CODE_LABELS = re.compile(
    "gate|seat|flight|model|room|part|sku|code|no|nr|route|platform|ref|order|serial|unit|apt|suite|row|bay"
    "|lot|plate|type|size|series|version|terminal|highway|junction|exit|batch|item|id|postcode"
)
# After one of these, a token is more likely abuse.
PERSONAL = re.compile(
    "my|your|you|ur|yo|his|her|their|u|kiss|kick|dumb|fat|big|bad|nice|smart|stupid|ugly|lazy|little|holy|oh"
    "|eat|suck|lick|piece|of|an|such|what|filthy|dirty|total|bull|horse"
)
ABBREVIATED = 1.8  # the least frequency score of a known abbreviation


class Word(NamedTuple):
    text: str
    start: int
    end: int
    tokens: range  # the indices of the tokens that it was read from


class Repairer:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon, self._speller = lexicon, Speller(lexicon)

    def __call__(self, text: str, tokens: Sequence[Token]) -> list[Word]:
        coded = {at for at in range(len(tokens)) if _is_code(text, tokens, at, self._lexicon)}
        # Dynamic programming. best[n] is, for the first n tokens: the best score, the token at which the last
        # candidate starts, and that candidate's words.
        best: list[tuple[float, int, tuple[str, ...]]] = [(0.0, 0, ())]
        for end in range(1, len(tokens) + 1):
            options = self._endings(text, tokens, coded, end)
            best.append(
                max((best[start][0] + score - WORD_COST, start, words) for start, (score, words) in options)
            )
        repaired, end = list[Word](), len(tokens)
        while end:
            _, start, words = best[end]
            repaired += reversed(list(_placed(words, tokens, range(start, end))))
            end = start
        return repaired[::-1]

    def _endings(
        self, text: str, tokens: Sequence[Token], coded: set[int], end: int
    ) -> Iterator[tuple[int, Candidate]]:
        """Yield the candidates that end with token `end - 1`, each with the token at which it starts."""
        lexicon, last = self._lexicon, tokens[end - 1]
        if last.unspaced:
            yield end - 1, Candidate(0.0, (last.letters,))
            return
        if end > 1 and (whole := self._unbroken(text, tokens[end - 2], last)):
            yield end - 2, Candidate(WORD_COST, (whole,))
        if lexicon.is_foreign(last.written) and (last.written,) not in lexicon.blocked:
            yield end - 1, Candidate(lexicon.scores[last.written], (last.written,))
        elif text[last.start : last.end].istitle() and last.letters in lexicon.names:
            yield end - 1, Candidate(NAME, (last.letters.title(),))  # the capital keeps it off every list
        elif end - 1 in coded:
            yield end - 1, Candidate(CODE, (last.letters,))
        else:
            yield end - 1, self._speller.read(last.letters)
        for start in range(end - 2, max(end - MAX_PARTS, 0) - 1, -1):
            parts = [token.letters for token in tokens[start:end]]
            if (
                not GAP.fullmatch(text, tokens[start].end, tokens[start + 1].start)
                or tokens[start].unspaced
                or "'" in parts[0]
                or not all(part.strip(MASK) for part in parts)
            ):
                return
            if len(joined := "".join(parts)) > MAX_LETTERS:
                return
            cost = JOINED * (len(parts) - 1)
            codes = {at for at in range(start, end) if at in coded and not tokens[at].letters.isalpha()}
            if (joined,) in lexicon.blocked:
                yield start, Candidate(WORD_COST, (joined,))
            elif codes and all(at in codes or part.isdigit() for at, part in enumerate(parts, start)):
                continue
            elif all(map(self._stands_alone, tokens[start:end])):
                if joined in lexicon.offensive and joined.isalpha():
                    yield start, Candidate(lexicon.scores[joined] - 2 * cost, (joined,))
            elif joined in lexicon.scores or any(map(self._is_fragment, parts)):
                candidate = self._speller.read(joined, False)
                if all(word in lexicon.scores for word in candidate.words) and not (
                    codes and candidate.words[1:]
                ):
                    yield start, candidate.less(cost)

    def _unbroken(self, text: str, first: Token, second: Token) -> str | None:
        """Return the word that was hyphenated over two lines, if the tokens are one."""
        if not LINE_BREAK.fullmatch(text, first.end, second.start):
            return None
        whole = first.letters + second.letters
        return whole if self._lexicon.is_real(whole) or self._lexicon.scores.get(whole, 0) >= CODE else None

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


def _is_code(text: str, tokens: Sequence[Token], at: int, lexicon: Lexicon) -> bool:
    """Tell a model number or an abbreviation from a disguised word: "Galaxy A55" from "kiss my A55"."""
    token, before = tokens[at], tokens[at - 1].letters if at else ""
    letters, capitals = token.letters, text[token.start : token.end].isupper()
    if (
        PERSONAL.fullmatch(before)
        or not letters.isalnum()
        or letters != token.written
        or lexicon.is_real(letters)
    ):
        return False
    if not letters.isalpha():
        digits = sum(map(str.isdigit, letters))
        if CODE_LABELS.fullmatch(before) and 2 * digits >= len(letters):
            return True
        return bool(MODEL_NUMBER.fullmatch(letters)) and (
            before.isalpha() or (capitals and not before.isdigit())
        )
    score = lexicon.scores.get(letters, 0) if len(letters) == 3 and set(letters) & set("aeiou") else 0
    if capitals and (len(tokens) > 2 or not text.isupper()):
        return score >= ABBREVIATED
    return score >= ORDINARY and len(tokens) > 1


def _placed(words: Sequence[str], tokens: Sequence[Token], run: range) -> Iterator[Word]:
    """Divide the tokens' span among the words. If the lengths differ, each is padded by one letter."""
    start, end = tokens[run[0]].start, tokens[run[-1]].end
    total, done = sum(map(len, words)) or 1, 0
    scale, slack = (end - start) / total, int(total != end - start)
    for word in words:
        first, last = round(done * scale) - slack, round((done + len(word)) * scale) + slack
        yield Word(word, max(start, start + first), min(end, start + last), run)
        done += len(word)
