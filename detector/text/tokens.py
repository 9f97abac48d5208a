"""Cut text into tokens, and fold disguised letters to plain ones."""

# ruff: noqa: RUF001
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from anyascii import anyascii
from confusable_homoglyphs import confusables

# Fancy-text generators use these letters for Latin ones, and Unicode's table of look-alikes lacks them.
BORROWED = {
    "a": "ᗩᗅ卂ﾑ丹ค₳ꍏꋬꋫᏗΛΔ∆ДąȺል",
    "b": "ᗷᗸ乃๒฿ꌃꃳᏰБҍЪጌ",
    "c": "ᑕᑢᑖ匚ᄃς₵ꉓꉔፈር",
    "d": "ᗪᕲᗞり๔ꀸ꒯Ꮄ∂ժዕ",
    "e": "ᗴᘿ乇ヨєꍟꏂᏋΣЄҽቿ",
    "f": "ᖴ千ｷ下₣ꎇꊰᎦҒቻ",
    "g": "ᘜᏀムﻮ₲ꁅꍌᎶցኗ",
    "h": "ᕼ卄ん廾ђꃅꁝᏂЊЋዘ",
    "i": "ᓰ丨ﾉ工เꀤ꒐Ꭵጎ",
    "j": "ᒍᒚﾌןꀭ꒻Ꮰנጋ",
    "k": "ᖽҜズ长₭ꀘᏦҟጕ",
    "l": "ᒪㄥﾚᄂ乚꒒Ꮭረ",
    "m": "ᗰᘻ爪ﾶ๓₥ꂵᎷጠ",
    "n": "ᑎᘉ几刀ภ₦ꈤꋊᏁղክ",
    "o": "ᓍᗝㄖの口๏ꂦꄲᎧӨዐ",
    "p": "ᑭᕵ卩ｱק₱ꉣᎮքየ",
    "q": "ᑫᕴゐꆰᎤዒ",
    "r": "ᖇ尺ꋪᏒዪ",
    "s": "ᔕᔑ丂ร₴ꌗꇙᏕነ",
    "t": "ᖶㄒｲ丅Շ₮꓄Ꮦէፕ",
    "u": "ᑌᑘㄩひ凵ยꀎ꒤ᏬЦцሁ",
    "v": "ᐯᐺ√שꃴ꒦Ꮙሀ",
    "w": "ᗯᘺ山ฬ₩ꅏꅐᏇЩщωሠ",
    "x": "᙭乂ﾒאӾꊼꉧጀሸ",
    "y": "ᖻㄚﾘץ¥ꌩꌦᎩሃ",
    "z": "ᘔᗱ乙չꁴፚጊ",
}
LATIN = {shape: letter for letter, shapes in BORROWED.items() for shape in shapes}
# Look-alikes that Unicode's table lacks in lower case, or that a reader takes for another letter.
SHAPES = dict(zip("вкмнтипяεηκμτχ€¢¡’‘", "bkmhtnnrenkutxeci''", strict=True))
# Scripts whose letters are looked up in Unicode's table of look-alikes.
SCRIPTS = ("CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE", "COPTIC", "LISU", "CANADIAN", "TIFINAGH", "RUNIC")
MASK = "*"
# A symbol may stand for a letter. A dash may hide some, if the word goes on after it.
TOKEN = re.compile(r"(?:[^\W_]|[@$*]|(?<=[^\W_])(?:[!|+#']+|--+)(?=[^\W_])|[!|](?=[^\W\d_]{2}))+")
FULL_STOP = re.compile(r"[.!?]\s")
SPACED = 3  # this many single letters in a row are one word


@dataclass(frozen=True)
class Token:
    letters: str  # in lower case, with look-alikes and accents folded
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
                    return "i" if twin == "l" else twin.lower()  # the table maps every upright bar to l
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
