"""Tell whether RapidOCR has really read a line.

Its confidence is not enough. In a script that it lacks, it skips letters or gives Latin ones of the same
shape, and is often sure of those.
"""

import re

from ..text.foreign import is_common_anywhere
from ..text.tokens import UNSPACED
from .lines import Line

CERTAIN, LIKELY, POSSIBLE = 0.95, 0.88, 0.7  # confidences
TURNED = 0.985  # the least for a rotated or mirrored read. Some way round, any script looks like Latin.
# Characters for each height's worth of a line's width. A wide character counts as two.
DENSE, SPACED_OUT = 1.2, 0.6
SHORTEST = 4  # letters. Fewer make a word by chance.
# What it makes of Greek and Cyrillic.
GREEK, DIGIT_IN_WORD = re.compile("[\u0370-\u03ff\u2206]"), re.compile(r"[A-Za-z]\d|\d[A-Za-z]")


def is_certain(line: Line, confidence: float) -> bool:
    """Tell whether the line needs no second reader."""
    if _density(line) < DENSE or GREEK.search(line.text) or re.fullmatch(UNSPACED, line.text):
        return False
    if confidence >= CERTAIN and not DIGIT_IN_WORD.search(line.text):
        return True
    return confidence >= POSSIBLE and is_words(line.text)


def is_read(line: Line, confidence: float) -> bool:
    """Tell whether the read will do, if no second reader does better."""
    if confidence >= CERTAIN and len(line.text) > 2:
        return _density(line) >= SPACED_OUT
    if len(line.text) > 2 and not GREEK.search(line.text) and not DIGIT_IN_WORD.search(line.text):
        least = POSSIBLE if is_words(line.text, SHORTEST - 1) else LIKELY
        return confidence >= least and _density(line) >= DENSE
    return is_certain(line, confidence)


def is_chance(line: Line, confidence: float) -> bool:
    """Tell whether a rotated or mirrored read may have come about by chance."""
    return (confidence < TURNED or len(line.text) <= 2) and not is_words(line.text)


def _density(line: Line) -> float:
    return (len(line.text) + len(re.findall(UNSPACED, line.text))) * line.height / max(line.width, 1)


def is_words(text: str, shortest: int = SHORTEST) -> bool:
    words = re.findall(r"\w+", text.lower())
    return sum(map(len, words)) >= shortest and text.isascii() and all(map(is_common_anywhere, words))
