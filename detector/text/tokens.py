"""Cut text into tokens, and fold disguised letters to plain ones."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from anyascii import anyascii
from confusable_homoglyphs import confusables

from .alphabets import LATIN

# Look-alikes that Unicode's table lacks in lower case, or that a reader takes for another letter.
SHAPES = dict(
    zip(
        "\u0432\u043a\u043c\u043d\u0442\u0438\u043f\u044f\u03b5\u03b7\u03ba\u03bc\u03c4\u03c7\u20ac\u00a2\u00a1\u2019\u2018",
        "bkmhtnnrenkutxeci''",
        strict=True,
    )
)
# Scripts whose letters are looked up in Unicode's table of look-alikes.
SCRIPTS = ("CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE", "COPTIC", "LISU", "CANADIAN", "TIFINAGH", "RUNIC")
MASK = "*"
# A symbol may stand for a letter. A dash may hide some, if the word goes on after it.
TOKEN = re.compile(r"(?:[^\W_]|[@$*]|(?<=[^\W_])(?:[!|+#']+|--+)(?=[^\W_])|[!|](?=[^\W\d_]{2}))+")
FULL_STOP = re.compile(r"[.!?]\s")
SPACED = 3  # so many lone letters in a row are one word


@dataclass(frozen=True)
class Token:
    letters: str  # folded
    written: str  # in lower case, but otherwise as it stands
    start: int
    end: int


@lru_cache(4096)
def _fold(character: str) -> str:
    if character.isascii():
        return character.lower()
    if unicodedata.category(character) in ("Cf", "Mn", "Me"):  # invisible, or an accent
        return ""
    if character in LATIN:
        return LATIN[character]
    name = unicodedata.name(character, "")
    if re.search(r"(REGIONAL INDICATOR|(SQUARED|CIRCLED) LATIN).* LETTER \w$", name):
        return name[-1].lower()
    plain = "".join(c for c in unicodedata.normalize("NFKD", character) if not unicodedata.combining(c))
    if plain.isascii():
        return plain.lower() if character.isalnum() or len(plain) == 1 or "LATIN" in name else " "
    if "LATIN" in name:
        return anyascii(character).lower()
    if not name.startswith(SCRIPTS):
        return SHAPES.get(character, character)
    for form in (plain, plain.lower()):
        if form in SHAPES:
            return SHAPES[form]
        for found in confusables.is_confusable(form, preferred_aliases=["latin"], greedy=True) or ():
            for twin in (entry["c"] for entry in found["homoglyphs"]):
                if twin.isascii() and twin.isalpha():
                    return "i" if twin == "l" else twin.lower()  # the table files every upright bar under l
    return plain.lower()


def fold(text: str) -> str:
    return "".join(map(_fold, text))


def tokenise(text: str) -> list[Token]:
    """Return the text's tokens. Single letters that are spaced out, by any mark, make one token."""
    tokens = []
    for lone, group in groupby(_pieces(text), lambda token: len(token.letters) == 1):
        run = list(group)
        if lone and len(run) >= SPACED:
            letters, written = "".join(t.letters for t in run), "".join(t.written for t in run)
            run = [Token(letters, written, run[0].start, run[-1].end)]
        tokens += run
    return tokens


def _pieces(text: str) -> Iterator[Token]:
    folded = list(map(_fold, text))
    places = [place for place, letters in enumerate(folded) for _ in letters]
    for match in TOKEN.finditer("".join(folded)):
        start, end = places[match.start()], places[match.end() - 1] + 1
        letters = re.sub(r"--+|#+", lambda run: MASK * len(run[0]), match[0])
        yield Token(letters, unicodedata.normalize("NFC", text[start:end]).lower(), start, end)
