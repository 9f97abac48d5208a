"""Choose ordinary English words by their frequency in wordfreq."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, zip_longest

import wordfreq
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from ...detector.languages import language, upstream

# What an adapter draws in place of an offensive word.
NEUTRAL = "smile"
# How many of the most frequent ordinary and policy words the miniature knows.
COMMON = 600
POLICY_WORDS = 200


def frequent_words(count: int, shortest: int = 4, languages: Sequence[str] = ("en",)) -> tuple[str, ...]:
    """Return the most frequent words of plain letters, except offensive ones, alternating languages."""
    listed = set(upstream()).union(*(language(code).words for code in languages if code != "en"))
    corpora = dict.fromkeys(language(code).corpus for code in languages)
    lists = [
        _plain_words(corpus) for corpus in corpora if corpus and corpus in wordfreq.available_languages()
    ]
    words = (
        w for w in chain.from_iterable(zip_longest(*lists)) if w and len(w) >= shortest and w not in listed
    )
    return tuple(dict.fromkeys(islice(words, count * len(lists))))[:count]


def _plain_words(corpus: str) -> Iterator[str]:
    return (w for w in wordfreq.iter_wordlist(corpus) if w.isalpha() and (w.isascii() or corpus != "en"))


def frequent_offensive_words(count: int) -> tuple[str, ...]:
    """Return the most frequent single words of the upstream list."""
    single = (word for word in upstream() if word.isalpha())
    return tuple(sorted(single, key=lambda word: -wordfreq.word_frequency(word, "en"))[:count])


def is_everyday(text: str) -> bool:
    """Tell whether each word of `text` is of plain letters, and is used at least once in a million words."""
    return all(word.isalpha() and wordfreq.word_frequency(word, "en") >= 1e-6 for word in text.split())


def resembling(offensive: Sequence[str], harmless: Sequence[str]) -> list[str]:
    """Return those of `harmless`, in order, that hold a short offensive word or are one letter from it."""
    return list(_resembling(tuple(offensive), tuple(harmless)))


@lru_cache(4)  # it takes seconds, and one run asks several times
def _resembling(offensive: tuple[str, ...], harmless: tuple[str, ...]) -> list[str]:
    found = set()
    for word in (word for word in offensive if word.isalpha() and 2 < len(word) < 9):
        near = process.extract(word, harmless, scorer=Levenshtein.distance, score_cutoff=1, limit=None)
        found |= {other for other, _, _ in near} | set(
            islice((other for other in harmless if word in other), 40)
        )
    return [word for word in harmless if word in found]
