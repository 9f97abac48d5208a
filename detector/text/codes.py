"""Tell model numbers and abbreviations from words in disguise: "Galaxy A55" from "kiss my A55"."""

import re
from collections.abc import Sequence

from .lexicon import ORDINARY, Lexicon
from .tokens import Token

CODE = re.compile(r"[a-z]\d{2,}|\d[a-z]")
# After one of these, any token with digits is a code.
LABELS = re.compile(
    "gate|seat|flight|model|room|part|sku|code|no|nr|route|platform|ref|order|serial|unit|apt|suite|row|bay"
    "|lot|plate|type|size|series|version|terminal|highway|junction|exit|batch|item|id|postcode"
)
# After one of these, a token is more likely abuse.
PERSONAL = re.compile(
    "my|your|you|ur|yo|his|her|their|u|kiss|kick|dumb|fat|big|bad|nice|smart|stupid|ugly|lazy|little|holy|oh"
    "|eat|suck|lick|piece|of|an|such|what|filthy|dirty|total|bull|horse"
)
ABBREVIATED = 1.8  # the score from which a corpus knows an abbreviation


def is_code(text: str, tokens: Sequence[Token], at: int, lexicon: Lexicon) -> bool:
    """Tell whether a token is to be read as it is written."""
    token, before = tokens[at], tokens[at - 1].letters if at else ""
    letters, capitals = token.letters, text[token.start : token.end].isupper()
    if (
        PERSONAL.fullmatch(before)
        or not letters.isalnum()
        or letters != token.written
        or lexicon.is_real(letters)
    ):
        return False
    if not letters.isalpha():
        digits = sum(map(str.isdigit, letters))
        if LABELS.fullmatch(before) and 2 * digits >= len(letters):
            return True
        return bool(CODE.fullmatch(letters)) and (before.isalpha() or (capitals and not before.isdigit()))
    score = lexicon.scores.get(letters, 0) if len(letters) == 3 and set(letters) & set("aeiou") else 0
    if capitals and (len(tokens) > 2 or not text.isupper()):
        return score >= ABBREVIATED
    return score >= ORDINARY and len(tokens) > 1
