"""Rewrite text in the form that the text model's encoder knows far better.

Hindi that was typed in Latin letters becomes Devanagari, and the Arabic dialects come closer to the standard.
"""

# ruff: noqa: RUF001
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

from anyascii import anyascii
from rapidfuzz import fuzz

from .. import languages as lists
from .foreign import romanised
from .lexicon import dictionary, frequencies
from .tokens import Token, as_written

# The ways in which people type each sound, with one of them.
SOUNDS = {
    **{"chh?": "c", "ph": "f", "sh": "s", "w": "v", "z": "j", "q": "k", "ee": "i", "oo": "u"},
    **{"ai|ei|ay$": "e", "au|ou": "o", "(?<=i)y": "", "e(?=h)": "a", r"([^a])\1+": r"\1", "aa$": "a"},
}
SIGNS = str.maketrans({"\u0901": "n", "\u0902": "n", "\u0943": "ri"})  # which anyascii spells otherwise
SHORT_A = re.compile("([\u0915-\u0939]\u093c?)(?![\u093c-\u094d]|$)")  # a consonant with no vowel sign
LONG_A = re.compile("[\u0906\u093e]")
LIKENESS = 0.08  # what each point of rapidfuzz's ratio is worth, on the lexicon's scale
ENGLISH = 0.5  # an English word stays, if it is commoner by this than the Hindi one

ARABIC = re.compile("[\u0621-\u064a]")
PERSIAN = re.compile("[\u067e\u0686\u06a9\u06af\u06c1\u06cc\u06d2]")  # letters that Urdu has too
# The dialects' verbs: negated, in the present, in the future, and in the plural.
NEGATED = re.compile("^ما?(...+)ش$")
VERBS = {
    **{"^ب([يتن]..+)": r"\1", "^[هح]([يتن]..+)": r"س\1"},
    **{"^با?(...+)": r"أ\1", "^[هح]ا?(...+)": r"سأ\1", "(...)وا?$": r"\1ون"},
}
COMMON, KNOWN, RARER = 3.8, 2.0, 0.3  # a common word stays. A new form must be known, and not much rarer.


def standard_form(tokens: Sequence[Token]) -> str:
    text = as_written(tokens)
    if romanised([token.written for token in tokens]) == lists.language("hi"):
        return as_written([replace(token, written=_in_devanagari(token.written)) for token in tokens])
    if ARABIC.search(text) and not PERSIAN.search(text):
        return as_written([replace(token, written=_in_standard_arabic(token.written)) for token in tokens])
    return text


@lru_cache(1 << 14)
def _in_standard_arabic(word: str) -> str:
    known, words = frequencies("ar"), _pairs("ar", "dialect")
    if word in words or known.get(word, 0) >= COMMON:
        return words.get(word, word)
    word, negated = NEGATED.subn(r"\1", word)
    for pattern, standard in VERBS.items():
        if known.get(new := re.sub(pattern, standard, word), 0) > max(KNOWN, known.get(word, 0) - RARER):
            word = new
    return "لا " * negated + word


@lru_cache(1 << 14)
def _in_devanagari(word: str) -> str:
    """Return the likeliest Hindi word with the sound of a word, or else the word itself."""
    if word in (irregular := _pairs("hi", "spellings")):
        return irregular[word]
    sound = _sound(word)
    if not (candidates := _words().get(_skeleton(sound))) or word in lists.own("identity"):
        return word
    best = max(candidates, key=lambda it: frequencies("hi")[it[0]] + LIKENESS * _likeness(sound, it[1]))[0]
    english = len(word) > 2 and word in dictionary() and frequencies("en").get(word, 0)
    return word if english > frequencies("hi")[best] + ENGLISH else best


@cache
def _words() -> dict[str, list[tuple[str, str]]]:
    """Return Hindi's words, each with its sound, by their skeletons. No obscenity is ever guessed at."""
    found = defaultdict(list)
    for word in frequencies("hi"):
        if re.fullmatch("[\u0900-\u097f]+", word) and word not in lists.language("hi").offensive:
            spelt = LONG_A.sub("aa", SHORT_A.sub(r"\1a", word)).translate(SIGNS)
            sound = _sound(anyascii(spelt).lower())
            found[_skeleton(sound)].append((word, sound))
    return dict(found)


def _sound(word: str) -> str:
    for pattern, spelling in SOUNDS.items():
        word = re.sub(pattern, spelling, word)
    return word


def _likeness(typed: str, sound: str) -> float:
    """People type a long a with one letter or with two."""
    return (fuzz.ratio(typed, sound) + 2 * fuzz.ratio(typed.replace("aa", "a"), sound.replace("aa", "a"))) / 3


def _skeleton(sound: str) -> str:
    """People put in or leave out a short a, an h, and the n of a nasal ending."""
    return sound[:1] + re.sub("[ah]|(?<=[eiou])n$", "", sound[1:])


@cache
def _pairs(code: str, name: str) -> dict[str, str]:
    return dict(it.split("=") for it in lists.language(code).own(name))
