"""Tell which language a word is in: "negro" is harmless in "el gato negro", and "con" in "pro and con"."""

from collections.abc import Sequence
from functools import cache, lru_cache
from unicodedata import normalize

import wordfreq

from ...core.text import key
from .. import languages as lists
from .lexicon import ORDINARY, Lexicon, dictionary, frequencies
from .tokens import Token, fold, script_of

LARGE = ("en", "es", "de", "fr", "pt")
# All on the lexicon's scale, where 1 is tenfold.
UNKNOWN = 2.3  # the score of a word that is not among a language's common ones
RARE, EVERYDAY = 2.5, 4.0
MARGIN = 1.2  # by which the words around must be likelier in the other language
COMMONER = 0.5  # and by which the word itself must be
RADII = (1, 2, 4)  # in words
# A word that English texts hold this often is a name or an abbreviation there, unless it is a loan.
NAMED, BORROWED = 1.5, 1.5  # a loan is commoner by this in its own language
FOREIGN_SHARE = 0.2  # of a passage's words. With more, its spelling is not corrected to English.
FEWEST_MARKERS = 2


@cache
def languages_in(script: str) -> tuple[str, ...]:
    """Return a script's languages that have a word list and word frequencies, the large ones first."""
    found = map(lists.language, (*LARGE, *lists.languages()))
    return tuple(dict.fromkeys(it.short for it in found if it.script == script and it.corpus))


@lru_cache(1 << 14)
def _score(word: str, code: str) -> float:
    return frequencies(code, "small").get(word.casefold(), UNKNOWN)


def is_common_abroad(word: str) -> bool:
    return any(_score(word, code) >= ORDINARY for code in LARGE)


def is_common_anywhere(word: str) -> bool:
    return any(_score(word, code) >= ORDINARY for code in languages_in(script_of(word)))


def is_native(written: str) -> bool:
    """Tell a word of another script from a Latin one that is disguised in its letters."""
    if any(letter.isascii() and letter.isalpha() for letter in written) or not languages_in(
        script_of(written)
    ):
        return False
    return not fold(written).isascii() or is_common_anywhere(written)


def is_english(tokens: Sequence[Token]) -> bool:
    def is_foreign(token: Token) -> bool:
        word = token.written
        if token.letters in dictionary() or not any(map(str.isalpha, word)):
            return False
        if token.unspaced or is_native(word):
            return True
        if not word.isascii():
            return is_common_anywhere(word)
        return max(_score(word, code) for code in LARGE) > max(_score(word, "en") + 1, ORDINARY)

    return sum(map(is_foreign, tokens)) < FOREIGN_SHARE * len(tokens) and not romanised(
        [token.written for token in tokens]
    )


def romanised(words: Sequence[str]) -> lists.Language | None:
    """Return the language of words that are typed in Latin letters though it has another script, if any."""
    # People write a long vowel with one letter or with two.
    short = (word.replace("aa", "a").replace("ee", "i").replace("oo", "u") for word in words)
    forms = {(word, word if word in dictionary() else form) for word, form in zip(words, short, strict=True)}
    for language, markers in _markers():
        if sum(not markers.isdisjoint(it) for it in forms) >= max(FEWEST_MARKERS, FOREIGN_SHARE * len(forms)):
            return language
    return None


@cache
def _markers() -> list[tuple[lists.Language, frozenset[str]]]:
    found = map(lists.language, lists.languages())
    return [(it, frozenset(it.own("markers"))) for it in found if it.own("markers")]


def is_in_language(words: Sequence[str], around: Sequence[str], code: str) -> bool:
    """Tell whether words that are on the list of the language `code` are meant in that language.

    If they are harmless in another language, the words `around` must show this one. So must they for a word
    that is too short or too rare to be told from a name.
    """
    whole, language = "".join(words), lists.language(code)
    script, home = script_of(whole), language.short
    around = [word for word in around if script_of(word) == script]
    typed = romanised([*words, *around])
    if typed == language:
        return True
    if typed and language.script == script and len(whole) <= 5:
        return False
    rivals = [other for other in languages_in(script) if other != home]
    # With no words around it, a large language's obscenity is likelier than a small language's harmless word.
    for rival in rivals if around or home not in LARGE else set(rivals).intersection(LARGE):
        if all(_is_word_of(word, rival, home) for word in words) and _lead(around, home, [rival]) < MARGIN:
            return False
    if script != "LATIN" or len(whole) > 5:
        return True
    if language.script != script:  # it is romanised
        return len(whole) > 3
    return (len(whole) > 3 and _score(whole, home) > UNKNOWN) or _lead(around, home, rivals) >= MARGIN


def _is_word_of(word: str, code: str, home: str) -> bool:
    """Tell whether a word that `home` lists is harmless in the language `code`, and not just a loan."""
    language = lists.language(code)
    if word in language.words and code != "en":
        return False
    if word in language.own("spared") or (code == "en" and word in dictionary()):
        return True
    if code == "en":
        return frequencies("en").get(word, 0) > max(NAMED, frequencies(home, "small").get(word, 0) - BORROWED)
    return _score(word, code) >= max(ORDINARY, _score(word, home) - COMMONER)


def is_harmless_here(
    parts: Sequence[str], before: Sequence[str], after: Sequence[str], homes: Sequence[str], lexicon: Lexicon
) -> bool:
    """Tell whether a word that matches a list of the languages `homes` is really a harmless foreign word.

    `parts` are its tokens. `before` and `after` are the words of its sentence on either side.
    """
    written = "".join(parts)
    if is_native(written):
        return all(lists.language(home).script != script_of(written) for home in homes)
    if any(map(_is_accented_word, parts)) and not any(map(lexicon.is_listed, parts)):
        return True
    if not written.isalpha():
        return False
    if language := romanised([*before, *parts, *after]):
        spared = language.own("spared")
        listed = any(lexicon.is_listed(part) and part not in spared for part in parts)
        return written in spared or not (listed or lexicon.offends(written))
    if len(parts) > 1:  # they were joined only because they are no English words
        for at in (at for at, part in enumerate(parts) if lexicon.is_listed(part)):
            left, right = [*before, *parts[:at]], [*parts[at + 1 :], *after]
            return is_harmless_here([parts[at]], left, right, homes, lexicon) and all(
                is_common_abroad(part) and not lexicon.is_listed(part)
                for part in (*parts[:at], *parts[at + 1 :])
            )
        around = [*before[-2:], *after[:2]]
        return any(
            all(_score(part, code) >= ORDINARY for part in parts) and _lead(around, code, homes) >= MARGIN
            for code in languages_in("LATIN")
        )
    repaired = not lexicon.is_listed(written)
    for code in languages_in("LATIN"):
        if code in (lists.language(home).short for home in homes):
            continue
        lead = max(_lead([*before[-radius:], *after[:radius]], code, homes) for radius in RADII)
        # An everyday word that stands alone needs no context. It must be commoner if it is short, or if its
        # language is small.
        least = EVERYDAY + (len(written) == 4) + COMMONER * (code not in LARGE)
        plain = len(written) > 3 and _score(written, code) >= least
        alone = repaired and plain and not (before or after)
        if (lead >= MARGIN or alone) and _is_harmless(written, code, homes, repaired):
            return True
    return False


def _is_accented_word(word: str) -> bool:
    # wordfreq would look up a word in fancy letters, or with an invisible one, as the plain word.
    if normalize("NFKC", word).casefold().isascii() or not word.isalpha() or script_of(word) != "LATIN":
        return False
    return is_common_anywhere(word) or any(wordfreq.zipf_frequency(word, code) >= RARE for code in LARGE[1:])


def _lead(words: Sequence[str], code: str, homes: Sequence[str]) -> float:
    """Return how much likelier the words are in the language `code` than in any of `homes`."""
    return min(sum(_score(word, code) - _score(word, home) for word in words) for home in homes)


def _is_harmless(word: str, code: str, homes: Sequence[str], repaired: bool) -> bool:
    language = lists.language(code)
    if word in language.own("spared"):
        return True
    if key(word) in language.words:
        return False
    if code == "en":
        return word in dictionary()
    there = wordfreq.zipf_frequency(word, language.corpus) if repaired else _score(word, code)
    here = max(wordfreq.zipf_frequency(word, lists.language(home).corpus) for home in homes)
    return there >= max(here + COMMONER, 0 if repaired else ORDINARY)
