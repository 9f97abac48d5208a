"""Tell whether RapidOCR has really read a line.

Its confidence is not enough. In a script that it lacks, it skips letters or gives Latin ones of the same
shape, and is often sure of those.
"""

import re

from ...core.text import key
from ..text.foreign import is_common_anywhere
from ..text.lexicon import dictionary
from ..text.tokens import UNSPACED
from .lines import Line

CERTAIN, LIKELY, POSSIBLE = 0.95, 0.88, 0.7  # confidences
TURNED = 0.985  # the least for a rotated or mirrored read. Some way round, any script looks like Latin.
# Characters for each height's worth of a line's width. A wide character counts as two.
DENSE, SPACED_OUT = 1.2, 0.6
SHORTEST = 4  # letters. Fewer make a word by chance.
# What it makes of Greek and Cyrillic.
GREEK, DIGIT_IN_WORD = re.compile("[\u0370-\u03ff\u2206]"), re.compile(r"[A-Za-z]\d|\d[A-Za-z]")
UNLIKELY = re.compile("[B-DF-HJ-NP-TV-XZ]{3,}|[17]{3,}")  # what it makes of Devanagari, and of Hebrew
SHARED_CAPITALS, PI_OR_ACCENT = re.compile("[ABCEHIKMNOPTXYZ' ]{4,}"), re.compile("II[A-Z]|'[AEHIOY]")


def is_certain(line: Line, confidence: float) -> bool:
    """Tell whether the line needs no second reader."""
    if _density(line) < DENSE or GREEK.search(line.text) or re.fullmatch(UNSPACED, line.text):
        return False
    if _is_unlikely(line, confidence):
        return False
    if confidence >= CERTAIN and not (
        DIGIT_IN_WORD.search(line.text) or SHARED_CAPITALS.fullmatch(line.text)
    ):
        return True
    return confidence >= POSSIBLE and is_words(line.text)


def is_read(line: Line, confidence: float) -> bool:
    """Tell whether the read will do, if no second reader does better."""
    if _is_unlikely(line, confidence) or (GREEK.search(line.text) and re.search("[A-Za-z]{2}", line.text)):
        return False
    if SHARED_CAPITALS.fullmatch(line.text) and PI_OR_ACCENT.search(line.text) and not is_words(line.text):
        return False
    if confidence >= CERTAIN and len(line.text) > 2:
        return _density(line) >= SPACED_OUT
    if len(line.text) > 2 and not GREEK.search(line.text) and not DIGIT_IN_WORD.search(line.text):
        least = POSSIBLE if is_words(line.text) or key(line.text) in dictionary() else LIKELY
        return confidence >= least and _density(line) >= DENSE
    return is_certain(line, confidence)


def is_chance(line: Line, confidence: float) -> bool:
    """Tell whether a rotated or mirrored read may have come about by chance."""
    if confidence >= TURNED and len(line.text) > 2:
        return False
    return confidence < LIKELY or not is_words(line.text)


def _is_unlikely(line: Line, confidence: float) -> bool:
    """Tell whether it is a row of consonants or strokes, and less sure than real initials or numbers are."""
    return confidence < TURNED and bool(UNLIKELY.fullmatch(line.text))


def _density(line: Line) -> float:
    return (len(line.text) + len(re.findall(UNSPACED, line.text))) * line.height / max(line.width, 1)


def is_words(text: str) -> bool:
    words = re.findall(r"\w+", text.lower())
    return sum(map(len, words)) >= SHORTEST and text.isascii() and all(map(is_common_anywhere, words))
