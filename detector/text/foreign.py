"""Tell when a word is harmless in the language of its sentence, as "negro" is in "el gato negro"."""

from collections.abc import Sequence
from functools import lru_cache

import wordfreq

from ...core.text import key
from .. import languages as lists
from .lexicon import ORDINARY, Lexicon, dictionary, frequencies

# The languages in Latin letters that a sentence may be in, whatever the policy's are.
LARGE = ("en", "es", "de", "fr", "pt")
CANDIDATES = (*LARGE, "it", "nl", "sv", "da", "no", "fi", "pl", "cs", "ro", "hu", "tr", "id", "vi")
# All on the lexicon's scale, where 1 is tenfold.
UNKNOWN = 2.3  # the score of a word that is not among a language's common ones
EVERYDAY = 4.0
MARGIN = 1.2  # by which the words around must be likelier in the other language
COMMONER = 0.5  # and by which the word itself must be
RADII = (1, 2, 4)  # in words


@lru_cache(1 << 14)
def _score(word: str, code: str) -> float:
    return frequencies(code, "small").get(word.replace("\u00df", "ss"), UNKNOWN)


def is_common_abroad(word: str) -> bool:
    return any(_score(word, code) >= ORDINARY for code in LARGE)


def is_harmless_here(
    parts: Sequence[str], before: Sequence[str], after: Sequence[str], homes: Sequence[str], lexicon: Lexicon
) -> bool:
    """Tell whether a word that matches a list of the languages `homes` is really a harmless foreign word.

    `parts` are its tokens. `before` and `after` are the words of its sentence on either side.
    """
    homes = [code for code in homes if lists.language(code).corpus]
    if not homes or not (written := "".join(parts)).isalpha():
        return False
    if len(parts) > 1:  # they were joined only because they are no English words
        if any(map(lexicon.is_listed, parts)):
            return False
        around = [*before[-2:], *after[:2]]
        return any(
            all(_score(part, code) >= ORDINARY for part in parts) and _lead(around, code, homes) >= MARGIN
            for code in CANDIDATES
        )
    repaired = not lexicon.is_listed(written)
    for code in CANDIDATES:
        if code in (lists.language(home).ocr for home in homes):
            continue
        lead = max(_lead([*before[-radius:], *after[:radius]], code, homes) for radius in RADII)
        # An accented word, or an everyday one of a large language, is accepted without any context.
        plain = code in LARGE and len(written) > 4 and _score(written, code) >= EVERYDAY
        alone = (
            repaired
            and not (before or after)
            and (plain or (not written.isascii() and _score(written, code) >= ORDINARY))
        )
        if (lead >= MARGIN or alone) and _is_harmless(written, code, homes, repaired):
            return True
    return False


def _lead(words: Sequence[str], code: str, homes: Sequence[str]) -> float:
    """Return how much likelier the words are in the language `code` than in any of `homes`."""
    return min(sum(_score(word, code) - _score(word, home) for word in words) for home in homes)


def _is_harmless(word: str, code: str, homes: Sequence[str], repaired: bool) -> bool:
    language = lists.language(code)
    if word in language.own("spared"):
        return True
    if code in lists.languages() and key(word) in language.words:
        return False
    if code == "en":
        return word in dictionary()
    there = wordfreq.zipf_frequency(word, language.corpus) if repaired else _score(word, code)
    here = max(wordfreq.zipf_frequency(word, lists.language(home).corpus) for home in homes)
    return there >= max(here + COMMONER, 0 if repaired else ORDINARY)
