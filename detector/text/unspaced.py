"""Find the listed words of Chinese, Japanese, Korean and Thai, where no spaces show what a word is.

A listed string counts only if the likeliest way to cut its sentence into words has it as one. So it passes
inside a harmless word, or across the boundary of two.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from anyascii import anyascii

from .. import languages as lists
from .lexicon import LISTED_FLOOR, ORDINARY, SUSPICION, frequencies
from .other_lists import Hit, Listed, entries
from .spelling import WORD_COST
from .tokens import UNSPACED, UNSPACED_RUN, script_of

# A clause is searched without its spaces and symbols, which people put in to get past a filter.
CLAUSE = re.compile(r'[^,;:!?"\u3001\u3002\u201c\u201d\u300c\u300d\uff01\uff0c\uff1a\uff1b\uff1f]+')
CHARACTER = re.compile(rf"{UNSPACED}[\u3099\u309a\uff9e\uff9f]?|[^\W_]")
REACH, LONGEST = 6, 8  # characters: of the context on each side, and of an ordinary word
# On the lexicon's scale.
UNKNOWN, INNOCENT = 1.0, 7.0  # the scores of a character that is no word, and of a word listed as harmless
SPLIT, HOMOPHONE = 1.0, 1.0  # the costs of a gap in a listed word, and of other characters with its sound


class Clause(NamedTuple):
    text: str  # without spaces or symbols, and in the letters that the lists use
    spans: list[tuple[int, int]]  # of each of its characters, in the whole text


def unspaced_hits(text: str) -> Iterator[Hit]:
    """Yield the entries in the text, of every level."""
    for found in CLAUSE.finditer(text):
        scripts = {script_of(letter) for run in UNSPACED_RUN.findall(found[0]) for letter in run}
        for code in (code for code in lists.UNSPACED if lists.language(code).script in scripts):
            if code != "zh" or "KANA" not in scripts:
                yield from _hits(_clause(found, code), code)
        if scripts == {"CJK"}:  # a short Japanese text may have no kana
            clause = _clause(found, "ja")
            entry = _entries("ja").get(clause.text)
            if entry and frequencies("zh").get(_clause(found, "zh").text, 0) < ORDINARY:
                yield Hit(entry, clause.spans[0][0], clause.spans[-1][1])


def _hits(clause: Clause, code: str) -> Iterator[Hit]:
    text, spans = clause
    alone = lists.language(code).own("alone")
    for start, end, entry, cost in _candidates(text, code):
        if (entry.word in alone or end - start == 1) and end - start < len(text):
            continue
        if _is_in_latin_word(text, start - 1) or _is_in_latin_word(text, end - 1):
            continue
        cost += SPLIT * any(spans[at][1] < spans[at + 1][0] for at in range(start, end - 1))
        before, word, after = text[max(start - REACH, 0) : start], text[start:end], text[end : end + REACH]
        own = max(frequencies(code).get(word, 0), LISTED_FLOOR) + SUSPICION - WORD_COST - cost
        if cost and (word != _normal(entry.word, code)) and frequencies(code).get(word, 0) >= ORDINARY:
            continue
        as_listed = _likeliest(before, code) + own + _likeliest(after, code)
        if as_listed >= _likeliest(before + word + after, code, without=word) - 1e-6:
            yield Hit(entry, spans[start][0], spans[end - 1][1])


def _is_in_latin_word(text: str, at: int) -> bool:
    """Tell whether character `at` and the next are Latin letters, of which a listed string has only one."""
    return at >= 0 and bool(re.match("[a-z]{2}", text[at : at + 2]))


def _candidates(text: str, code: str) -> Iterator[tuple[int, int, Listed, float]]:
    """Yield where each listed string or its homophone stands, the longest first, with its cost."""
    listed, sounds = _entries(code), _sounds(code)
    spoken = list(map(_sound, text)) if sounds else []
    for start in range(len(text)):
        end = start + 1
        while end < len(text) and text[start:end] in _beginnings(code):
            end += 1
        for stop in range(max(end, min(start + LONGEST, len(text)) * bool(sounds)), start, -1):
            if entry := listed.get(text[start:stop]):
                yield start, stop, entry, 0
            elif sounds and (entry := sounds.get(tuple(spoken[start:stop]))):
                yield start, stop, entry, HOMOPHONE


def _likeliest(text: str, code: str, without: str = "") -> float:
    """Score the likeliest way to cut a text into words, with no listed word that holds `without`."""
    known, innocent, best = frequencies(code), _innocent(code), [0.0]

    def score(word: str) -> float:
        if word in innocent:
            return INNOCENT
        if without and without in word and word in _entries(code):
            return -WORD_COST
        return known.get(word, UNKNOWN if len(word) == 1 else -WORD_COST * len(word))

    for end in range(1, len(text) + 1):
        starts = range(max(end - LONGEST, 0), end)
        best.append(max(best[start] + score(text[start:end]) for start in starts) - WORD_COST)
    return best[-1]


def _clause(found: re.Match[str], code: str) -> Clause:
    letters, spans = "", list[tuple[int, int]]()
    for character in CHARACTER.finditer(found.string, *found.span()):
        letters += (normal := _normal(character[0], code))
        spans += [character.span()] * len(normal)
    return Clause(letters, spans)


@lru_cache(1 << 14)
def _normal(text: str, code: str) -> str:
    text = "".join(CHARACTER.findall(unicodedata.normalize("NFKC", text).lower()))
    return "".join(map(_simplifier().convert, text)) if code == "zh" else text


@lru_cache(1 << 14)
def _sound(character: str) -> str:
    return anyascii(character).lower() if script_of(character) == "CJK" else ""


@cache
def _simplifier() -> Any:
    from opencc import OpenCC

    return OpenCC("t2s")


@cache
def _entries(code: str) -> Mapping[str, Listed]:
    return {_normal(entry.word, code): entry for entry in entries(code) if not entry.word.isascii()}


@cache
def _beginnings(code: str) -> frozenset[str]:
    return frozenset(word[:size] for word in _entries(code) for size in range(1, len(word)))


@cache
def _sounds(code: str) -> Mapping[tuple[str, ...], Listed]:
    spoken = {tuple(map(_sound, word)): word for word in lists.language(code).own("soundalike")}
    return {sound: Listed(word, code) for sound, word in spoken.items() if all(sound)}


@cache
def _innocent(code: str) -> frozenset[str]:
    return frozenset(_normal(word, code) for word in lists.language(code).own("innocent"))
