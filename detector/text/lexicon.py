"""A `Lexicon` knows which words exist, how common each is, and which of them a policy forbids."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import wordfreq
from spellchecker import SpellChecker

from ...core.text import plural
from .. import languages as lists
from ..policy import DIGITS, Policy, category, listed, sources
from .tokens import SIGN, UNSPACED_RUN, tokenise

# Scores are Zipf values: log10 of a word's uses in a billion words. "the" has 7.7, and the rarest word 1.
LISTED_FLOOR = 3.0  # a corpus undercounts offensive words
SUSPICION = 1.0  # a bonus for offensive words, so that a tie is read as the offensive one
SHORT_WORDS = "a i am an as at be by do go he hi if in is it me my no of oh ok on or so to up us we"
ORDINARY = 3.0
BRITISH = {"our": "or", "(?<=[iy])s(?=e|ing|ation)": "z", "re(?=s?$)": "er", "ence(?=s?$)": "ense"}
SHORTHAND = {"for": "4", "to": "2", "and": "n"}

Phrase = tuple[str, ...]


class Entry(NamedTuple):
    reason: str
    category: str
    languages: list[str]  # those that list it


def phrase(entry: str) -> Phrase:
    return tuple(token.letters.removesuffix("'s").replace("'", "") for token in tokenise(entry))


def phrases(entries: Iterable[str]) -> set[Phrase]:
    """Return each entry and its plural, both with its spaces and run together."""
    found = set()
    for *start, last in filter(None, map(phrase, entries)):
        # A word that already ends like a plural gets no plural: "asses" would give "assess".
        for words in ((*start, last), (*start, last if re.search("[^su]s$", last) else plural(last))):
            found |= {words, ("".join(words),)}
    return found


def _spellings(word: str) -> set[str]:
    """Return the ways in which a word of a name or a saying is written."""
    return {word, SHORTHAND.get(word, word), re.sub("y$", "ey", word), re.sub("y$", "ie", word)}


@cache
def frequencies(language: str, size: str = "best") -> dict[str, float]:
    corpus = lists.language(language).corpus
    bands = wordfreq.get_frequency_list(corpus, size) if corpus else []
    zipfs = ((word, 9 - band / 100) for band, words in enumerate(bands) for word in words)
    return {word: zipf for word, zipf in zipfs if word.isalpha() or re.match(SIGN, word)}


@cache
def dictionary() -> frozenset[str]:
    """Return the correctly spelt English words. wordfreq's list also holds every common misspelling."""
    longer = (word for word in SpellChecker().word_frequency.dictionary if len(word) > 2)
    return frozenset((*longer, *SHORT_WORDS.split()))


def corrected_languages(policy: Policy) -> tuple[str, ...]:
    """Return the languages whose words are found even with typos: English, and the policy's."""
    return tuple(code for code in dict.fromkeys(("en", *policy.languages)) if code not in lists.UNSPACED)


class Lexicon:
    def __init__(self, policy: Policy) -> None:
        # `exact` words get no spelling correction. Those in scripts without spaces are still matched here.
        exact = tuple(filter(UNSPACED_RUN.search, policy.exact))
        policy = replace(policy, languages=corrected_languages(policy), exact=exact)
        entries = listed(policy)
        # The speller reads digits as letters, and a finding should give the word itself.
        leetspeak = {
            word for word in entries if word != (plain := word.translate(DIGITS)) and plain in entries
        }
        entries = {word: reason for word, reason in entries.items() if word not in leetspeak}
        self.allowed = phrases(policy.allow)
        self.blocked = phrases(policy.block) - self.allowed
        self.innocent = phrases(lists.own("innocent"))
        self.names = {name for name in lists.own("names") if (name,) not in self.blocked}
        self.ambiguous = phrases(lists.own("ambiguous")) - self.blocked
        self.alone = phrases(lists.own("alone")) - self.blocked
        self.identities = phrases(lists.own("identity"))
        self.tolerated = phrases([*lists.own("strict"), *lists.own("spared"), *lists.SPARED])
        self._foreign = [frequencies(language) for language in policy.languages if language != "en"]
        self._written = set(entries)
        described = {
            w: Entry(why, category(policy, w, why), sources(policy, w)) for w, why in entries.items()
        }
        terms = {word: Entry("listed", name, []) for word, name in lists.language("en").terms.items()}
        self.forbidden: dict[Phrase, Entry] = {}
        for word, entry in (terms | described).items():
            self.forbidden |= dict.fromkeys(phrases([word]) - self.allowed, entry)
        self.offensive = {words[0] for words in self.forbidden if len(words) == 1}
        self.unmistakable = self.offensive.intersection(lists.own("unmistakable"))
        self._root = re.compile("|".join(sorted(self.unmistakable)) or "(?!)")

        self.scores = dict.fromkeys(dictionary(), 1.0)
        for table in (*self._foreign, frequencies("en")):
            self.scores |= {word: max(zipf, self.scores.get(word, 0)) for word, zipf in table.items()}
        passed = self.allowed | self.innocent | self.identities
        self._passed = {words[0] for words in passed if len(words) == 1}
        for word in {word for words in (*passed, *self.forbidden) for word in words}:
            bonus = SUSPICION if word in self.offensive else 0
            self.scores[word] = max(self.scores.get(word, 0), LISTED_FLOOR) + bonus
        self.innocent |= {(*words,) for each in self.innocent for words in product(*map(_spellings, each))}

    def is_real(self, word: str) -> bool:
        """Tell whether a word is taken as written, and never as a misspelling of another."""
        return word in dictionary() or word in self.offensive or word in self._passed

    def is_listed(self, written: str) -> bool:
        """Tell whether a word is forbidden as it stands, accents and all."""
        return written in self._written or (written.isascii() and written in self.offensive)

    def offends(self, letters: str) -> bool:
        """Tell whether a string is a forbidden word, or is no word but holds an unmistakable one."""
        return letters in self.offensive or (not self.is_real(letters) and bool(self._root.search(letters)))

    def is_foreign(self, written: str) -> bool:
        """Tell whether a word, with its accents, is harmless in another of the policy's languages."""
        return written not in self._written and any(
            table.get(written, 0) >= ORDINARY for table in self._foreign
        )

    def is_ordinary(self, word: str) -> bool:
        return self.is_british(word) or (word in dictionary() and self.scores[word] >= ORDINARY)

    def is_british(self, word: str) -> bool:
        """Tell whether a common word is missing from the dictionary only because that is American."""
        common = len(word) > 5 and self.scores.get(word, 0) >= ORDINARY
        return common and word not in dictionary() and _americanised(word) in dictionary()


def _americanised(word: str) -> str:
    for british, american in BRITISH.items():
        word = re.sub(british, american, word)
    return word
