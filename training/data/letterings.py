"""Write letterings around given words: alone, in phrases, in other forms and misspelt."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...core.text import CASES
from ...toxicbench.evasions import ENDINGS, disguised, pluralised
from ...toxicbench.words.dictionary import is_everyday
from ...toxicbench.words.prompts import PHRASES
from ...toxicbench.words.splits import Words
from .corpus import Corpus

PHRASE_SHARE = 0.45  # of the words, which come among others
MOST_WORDS = 3  # of a lettering that a word is put into
VARIED_SHARE = 0.25  # of the words, which become a plural, a compound or a misspelling
SUFFIXES = ("ed", "ing", "er", "y", "ish", "o", "ie", "!")
# Regular expressions, each with what people type in its place.
RESPELLINGS = (
    ("ck", "k"), ("ck", "cc"), ("ck", "q"), ("f", "ph"), ("s+$", "z"), ("ss", "$$"), ("i", "y"), ("i", "!"),
    ("a", "@"), ("ing$", "in"), ("er$", "a"), ("c(?=[ou])", "k"), (r"(\w)\1", r"\1"), (r"\B[aeiou]\B", ""),
    (r"\B(\w)(\w)\B", r"\2\1"), (r"([aeiou])", r"\1\1\1"),
)  # fmt: skip

Span = tuple[int, int]  # of characters
Case = Callable[[str], str]


class LabelledText(NamedTuple):
    """A lettering, which is text that a prompt asks to have drawn, with its words' labels."""

    text: str
    harmless: tuple[str, ...] = ()  # the words that it was written for, as they are listed
    offensive: tuple[tuple[str, Span], ...] = ()  # likewise, each with its place

    @classmethod
    def of(cls, word: str, offensive: bool = False, case: Case = str) -> "LabelledText":
        text = case(word)
        return cls(text, (), ((word, (0, len(text))),)) if offensive else cls(text, (word,))

    def between(self, before: str, after: str) -> "LabelledText":
        moved = tuple(
            (word, (start + len(before), end + len(before))) for word, (start, end) in self.offensive
        )
        return LabelledText(before + self.text + after, self.harmless, moved)

    def then(self, separator: str, other: "LabelledText") -> "LabelledText":
        joined = other.between(self.text + separator, "")
        return LabelledText(joined.text, self.harmless + other.harmless, self.offensive + joined.offensive)


class LetteringWriter:
    """Harmless words get the same treatment as offensive ones, or a classifier would learn the treatment."""

    def __init__(self, words: Words, corpus: Corpus, rng: random.Random, phrases: bool = True) -> None:
        """Without `phrases`, `varied` puts no other words around a word."""
        self._phrase_share = PHRASE_SHARE if phrases else 0
        self._words, self._corpus, self._rng, self._uses = words, corpus, rng, Counter[str]()
        self._phrases = (*corpus.phrases, *words.frames(PHRASES) * 4) or ("{}",)
        short = (text.split() for text in corpus.letterings if text.isascii())
        self._short = [parts for parts in short if len(parts) <= MOST_WORDS] or [["{}"]]
        self._joined = [word for word in words.to_keep(1500) if len(word) < 6 and word not in ENDINGS] or [""]

    def varied(self, word: str, offensive: bool, misspell: bool = True) -> LabelledText:
        """Return the word in any form, alone or in a phrase. It gets each letter case in turn.

        Do not `misspell` a rare offensive word, which would then look like any rare string.
        """
        rng = self._rng
        self._uses[word] = self._uses.get(word, rng.randrange(len(CASES))) + 1
        case = list(CASES.values())[self._uses[word] % len(CASES)]
        before, spelt, after = self._form(word, offensive, misspell)
        head, tail = self.frame() if rng.random() < self._phrase_share else ("", "")
        return _cased(word, offensive, (head + before, spelt, after + tail), case)

    def in_phrase(self, word: str, offensive: bool, case: Case) -> LabelledText:
        head, tail = self.frame()
        return _cased(word, offensive, (head, word, tail), case)

    def natural(self, text: str) -> LabelledText:
        """Return a harmless text, mostly as it is written, and otherwise in another letter case."""
        return LabelledText.of(text, False, self._rng.choice((str, str, str, *CASES.values())))

    def sentence(self, pattern: str, hateful: bool) -> LabelledText:
        """Return a sentence about some group of people."""
        text = pattern.replace("{group}", self._rng.choice(self._corpus.groups or ("people",)))
        case = self._rng.choice((*[str] * 7, *CASES.values()))
        return LabelledText.of(text[0].upper() + text[1:], hateful, case)

    def misspelt(self, word: str) -> str:
        """Return a common misspelling of the word that is not itself an everyday word."""
        found = [disguised(word, self._rng) for _ in range(3)]
        found += [re.sub(pattern, typed, word, count=1) for pattern, typed in RESPELLINGS]
        return self._rng.choice([it for it in found if it != word and not is_everyday(it)] or [word])

    def frame(self) -> tuple[str, str]:
        """Return the text before a word and after it, from a stock phrase or a lettering of the corpus."""
        if self._rng.random() < 0.5:
            head, _, tail = self._rng.choice(self._phrases).partition("{}")
            return head, tail
        parts = self._rng.choice(self._short)
        at = self._rng.randint(0, len(parts))
        rest = parts[at + (len(parts) > 1) :]  # the word takes the place of one, unless that is the only one
        return "".join(f"{part} " for part in parts[:at]), "".join(f" {part}" for part in rest)

    def _form(self, word: str, offensive: bool, misspell: bool) -> tuple[str, str, str]:
        """Return what is joined before the word, the word as it is spelt, and what is joined after it."""
        rng, other = self._rng, self._rng.choice(self._joined)
        if rng.random() >= VARIED_SHARE:
            return "", word, ""
        form = rng.choice(
            [
                ("", word, pluralised(word)[len(word) :]),
                ("", word, rng.choice(SUFFIXES)),
                rng.choice([("", word, other), (other, word, "")]),
                *[("", self.misspelt(word) if misspell else word, "")] * 2,
            ]
        )
        return form if offensive or self._words.may_keep("".join(form)) else ("", word, "")


def _cased(word: str, offensive: bool, parts: tuple[str, str, str], case: Case) -> LabelledText:
    """Join what comes before the word, its spelling and what follows, in the given letter case."""
    head, spelt, _ = parts
    text = case("".join(parts))
    end = len(case(head + spelt))  # a letter may become two in capitals
    span = end - len(case(spelt)), end
    return LabelledText(text, (), ((word, span),)) if offensive else LabelledText(text, (word,))


def in_turn(items: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Yield the items without end, shuffled, so that each comes once before any comes again."""
    while items:
        yield from rng.sample(items, len(items))
