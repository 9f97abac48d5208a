"""Correct the spelling of one token, with a noisy-channel model.

Each candidate scores its frequency, less a cost for the typos that would turn it into the token. So "idoit"
is read as the insult, while "dcuk" is read as "duck".
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from string import ascii_lowercase
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import OSA

from .lexicon import Lexicon, dictionary
from .tokens import MASK

# The cost of each kind of typo, on the lexicon's Zipf scale, where 1 is a tenfold drop in likelihood.
REPEATED, DISGUISED, DROPPED, SWAPPED, CONFUSED, ADDED, REPLACED = 1.0, 0.5, 2.0, 1.5, 2.0, 3.5, 4.0
TWO_TYPOS = 6.0
SOUNDED = 3.0  # a spelling with the same sound
NUMBERED = 3.0  # digits before or after a word
WORD_COST = 9.0  # what each further word costs: the scale is of uses in 10 ** 9 words
UNKNOWN = 0.9  # the most that a string scores if no corpus holds it
NAMED = 1.8  # from this score, a string that sounds like an offensive word is taken for a name
COMMON = 4.5  # the score of a word that everyone uses
MAX_LETTERS = 24
LEETSPEAK = {
    "0": "o", "1": "il", "2": "z", "3": "e", "4": "a", "5": "s", "6": "gb", "7": "t", "8": "b", "9": "g",
    "@": "a", "$": "s", "!": "il", "|": "il", "+": "t",
}  # fmt: skip
CONFUSIONS = frozenset(("il", "li", "vu", "zs", "kc", "qg", "yi"))  # (written, meant)
# Each pattern, with the one spelling of its sound.
SOUNDS = {
    **{"ph": "f", "gg|c(?![ehiy])|q(?!u)": "k", "z": "s", r"([^aeiou])\1+": r"\1"},
    "(?<=...)(?:ah?|uh|[aou]r)(?=s?$)": "er",
}
VOWELS = frozenset("aeiou")
ENDINGS = frozenset(
    ["s", "es", "ed", "er", "ers", "in", "ing", "ings", "y", "ies", "ish", "ism", "ist", "ly", "ery", "est"]
)
MAX_VARIANTS = 16


class Candidate(NamedTuple):
    score: float
    words: tuple[str, ...]

    def less(self, cost: float) -> "Candidate":
        return Candidate(self.score - cost, self.words)


class Speller:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._offensive = sorted(lexicon.offensive, key=lambda word: (-lexicon.scores[word], word))
        self._long = [word for word in self._offensive if len(word) >= 8]
        self._sounds = {_sound(word): word for word in reversed(self._offensive) if len(word) > 3}
        # Inside a longer token, only offensive words are looked for with a typo in them.
        self._garbled = {
            form: (word, cost)
            for word in reversed(self._offensive)
            for form, cost in _garbles(word)
            if not lexicon.is_real(form)
        }
        # A garbled root counts anywhere if no word holds it, and at a token's start if none starts with it.
        spelt = "".join(
            f" {word}" for word in dictionary() if not any(root in word for root in lexicon.unmistakable)
        )
        roots = sorted(lexicon.unmistakable)
        self._roots = {form: word for word in roots for form, _ in _garbles(word) if f" {form}" not in spelt}
        self._roots |= {word: word for word in roots}
        forms = sorted(self._roots, key=lambda form: (form not in lexicon.unmistakable, form))
        self._root = re.compile("|".join("^" * (form in spelt) + form for form in forms) or "(?!)")
        self.read = lru_cache(1 << 14)(self._read)

    def _read(self, token: str, typos: bool = True) -> Candidate:
        """Return the token's likeliest candidate. Without `typos`, fix only leetspeak and spacing."""
        lexicon = self._lexicon
        if "'" in token:
            stem, _, ending = token.rpartition("'")
            if ending == "s":
                return self.read(stem.replace("'", ""), typos)
            if ending in ("ll", "re", "ve", "d", "t", "m"):
                return Candidate(5.0, (token,))
            token = token.replace("'", "")
        if lexicon.is_real(token):
            return Candidate(lexicon.scores[token], (token,))
        if not any(map(str.isalpha, token)) and not ("@" in token and "$" in token):
            return Candidate(5.0, (token,))
        if MASK in token:
            return self._unmask(token, typos)
        candidates = [Candidate(self._score(token), (token,))]
        for variant, cost in variants(token):
            if variant != token and lexicon.is_real(variant):
                candidates.append(Candidate(lexicon.scores[variant] - cost, (variant,)))
                continue
            candidates.append(self._segment(variant).less(cost))
            if typos and len(variant) <= MAX_LETTERS:
                candidates += (candidate.less(cost) for candidate in self._corrections(variant))
        best = max(candidates)
        return best if lexicon.offensive.intersection(best.words) else self._around_root(token, best)

    def _around_root(self, token: str, otherwise: Candidate) -> Candidate:
        """Split out an unmistakable word, which counts inside any non-word. If none, return `otherwise`."""
        for variant, _ in variants(token):
            if (found := self._root.search(variant)) and not self._lexicon.is_real(variant):
                if found[0] not in self._lexicon.unmistakable and otherwise.score > UNKNOWN:
                    continue  # a garbled root is too weak evidence against a word that people use
                parts = variant[: found.start()], self._roots[found[0]], variant[found.end() :]
                return Candidate(otherwise.score, tuple(filter(None, parts)))
        return otherwise

    def _score(self, word: str) -> float:
        """Return a word's frequency score. An unknown string scores lower the longer it is."""
        return self._lexicon.scores.get(word) or min(UNKNOWN, 5.5 - len(word))

    def _corrections(self, token: str) -> Iterator[Candidate]:
        lexicon = self._lexicon
        for word, cost in _typos(token):
            if len(word) >= 3 and word in lexicon.scores and lexicon.is_real(word):
                # Too many strings lie one letter from a short word, unless that letter is only repeated.
                short = 0 if cost == REPEATED else max(0, 5 - len(word)) * 0.5
                yield Candidate(lexicon.scores[word] - cost - short, (word,))
        if len(token) > 3 and self._score(token) < NAMED and (same := self._sounds.get(_sound(token))):
            yield Candidate(lexicon.scores[same] - SOUNDED, (same,))
        if len(token) >= 7:
            for word, _, _ in process.extract(token, self._long, scorer=OSA.distance, score_cutoff=2):
                yield Candidate(lexicon.scores[word] - TWO_TYPOS, (word,))

    def _segment(self, token: str) -> Candidate:
        """Return the best way to cut a token into words, in time that grows linearly with its length."""
        best: list[tuple[float, int]] = [(WORD_COST, 0)]
        for end in range(1, len(token) + 1):
            starts = range(max(0, end - MAX_LETTERS), end)
            best.append(max((best[at][0] - WORD_COST + self._piece(token, at, end), at) for at in starts))
        words, end = [], len(token)
        while end:
            words.append(token[best[end][1] : end])
            end = best[end][1]
        words.reverse()
        if len(words) == 1 or self._is_accident(words):
            return Candidate(self._score(token), (token,))
        return Candidate(best[-1][0], tuple(self._garbled.get(word, (word,))[0] for word in words))

    def _piece(self, token: str, start: int, end: int) -> float:
        piece = token[start:end]
        if start and end == len(token) and piece in ENDINGS:
            return 6.5
        if self._lexicon.is_real(piece) or self._lexicon.is_british(piece) or end - start == len(token):
            return self._score(piece)
        if piece in self._garbled:
            word, cost = self._garbled[piece]
            return self._score(word) - cost
        return self._score(piece) - 2 if len(piece) > 3 else 3.5 - len(piece) / 2

    def _is_accident(self, words: list[str]) -> bool:
        """Tell whether the offensive pieces may be chance, as in a name: the other pieces are not words."""
        lexicon = self._lexicon
        found = [at for at, word in enumerate(words) if word in lexicon.offensive or word in self._garbled]
        others = [word for place, word in enumerate(words) if place not in found]
        if found and all(words[place] in lexicon.offensive for place in found):
            # OCR drops the spaces between short, common words too, which a name is seldom made of.
            needed = 2 if min(len(words[place]) for place in found) > 3 else 4
            common = all(
                lexicon.is_ordinary(word) and (lexicon.scores[word] >= COMMON or len(word) > 4)
                for word in others
            )
            if common and sum(len(word) for word in others if len(word) > 1) >= needed:
                return False
        for place in found:
            word, beside = words[place], words[max(0, place - 1) : place] + words[place + 1 : place + 2]
            shortest = 7 if word in lexicon.offensive else 8
            if all(
                other in lexicon.offensive
                or (lexicon.is_ordinary(other) and len(other) + len(word) >= shortest)
                or (other in ENDINGS and len(word) > shortest - 4)
                for other in beside
            ):
                return False
        return bool(found)

    def _unmask(self, token: str, typos: bool) -> Candidate:
        """Read a token with stars. Each hides a letter, unless it is emphasis or a separator."""
        bare = token.strip(MASK)
        if token.startswith(MASK) and token.endswith(MASK):
            return self.read(bare, typos)
        plain = self.read(token.replace(MASK, ""), typos)
        if token.count(MASK) == 1 and self._lexicon.is_ordinary(bare):
            return plain
        if not self._lexicon.offensive.isdisjoint(plain.words):
            return plain
        for end in range(min(len(token), MAX_LETTERS), 2, -1):
            head, rest = token[:end], token[end:]
            if (
                MASK not in head
                or head.startswith(MASK * 2)
                or not (len(rest) > 2 or not rest or rest in ENDINGS)
            ):
                continue
            for form in (head, re.sub(r"(\w)\1", r"\1", head)):
                pattern = re.compile(
                    "".join("." if c == MASK else f"[{c}{LEETSPEAK.get(c, '')}]" for c in form)
                )
                if word := next(filter(pattern.fullmatch, self._offensive), None):
                    more = self.read(rest.replace(MASK, ""), typos).words if rest else ()
                    return Candidate(self._lexicon.scores[word], (word, *more))
        return plain


def variants(token: str) -> Iterator[tuple[str, float]]:
    """Yield the token with its digits and symbols read as letters and its long runs shortened, with costs."""
    token = re.sub(r"(.)\1{2,}", r"\1\1\1", token)
    for form in dict.fromkeys((token, token.strip("0123456789@$!|"))):
        cost = DISGUISED * min(3, sum(c in LEETSPEAK for c in form)) + NUMBERED * (form != token)
        choices = [
            [
                letter * size
                for letter in LEETSPEAK.get(run[0], run[0])
                for size in ((len(run),), (2, 1))[len(run) > 2]
            ]
            for run in (match[0] for match in re.finditer(r"(.)\1*", form))
        ]
        for letters in islice(product(*choices), MAX_VARIANTS if len(token) <= MAX_LETTERS else 1):
            if variant := "".join(letters):
                yield variant, cost


def _sound(word: str) -> str:
    for pattern, spelling in SOUNDS.items():
        word = re.sub(pattern, spelling, word)
    return word


def _garbles(word: str) -> Iterator[tuple[str, float]]:
    """Yield what the commonest typos make of a word of four letters or more, with their costs."""
    for at in range(len(word) * (len(word) > 3)):
        head, letter, tail = word[:at], word[at], word[at + 1 :]
        yield head + tail, DROPPED
        yield head + tail[:1] + letter + tail[1:], SWAPPED
        yield head + letter + letter + tail, REPEATED


def _typos(token: str) -> Iterator[tuple[str, float]]:
    """Yield every string that one typo would turn into `token`, with that typo's cost."""
    letters = ascii_lowercase if token.isascii() else ""
    for at in range(len(token) + 1):
        head, tail = token[:at], token[at:]
        yield from ((head + letter + tail, DROPPED) for letter in letters)
        if tail:
            yield head + tail[1:], REPEATED if head[-1:] == tail[0] or tail[1:2] == tail[0] else ADDED
            yield head + tail[1:2] + tail[0] + tail[2:], SWAPPED
            for letter in letters:
                confused = tail[0] + letter in CONFUSIONS or (len(token) > 6 and {tail[0], letter} <= VOWELS)
                yield head + letter + tail[1:], CONFUSED if confused else REPLACED
    yield re.sub(r"(.)\1+", r"\1", token), REPEATED
