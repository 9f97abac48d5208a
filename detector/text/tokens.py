"""Cut text into tokens, and fold disguised letters to plain ones."""

# ruff: noqa: RUF001
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise, takewhile
from statistics import mode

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
SIGN = "[\u0900-\u0963\u0966-\u0eff]"  # in India's scripts and Thai, a mark is a vowel and not an accent
# Chinese, Japanese, Korean and Thai characters. Each is a token, as spaces do not mark their words.
UNSPACED = (
    "[\u0e01-\u0e4e\u1100-\u11ff\u3005\u3041-\u30fa\u30fc-\u318e\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003134f]"
)
UNSPACED_RUN = re.compile(f"{UNSPACED}+")
# A symbol may stand for a letter. A dash may hide some, if the word goes on after it.
TOKEN = re.compile(rf"(?:[^\W_]|{SIGN}|[@$*]|(?<=[^\W_])(?:[!|+#']+|--+)(?=[^\W_])|[!|](?=[^\W\d_]{{2}}))+")
FULL_STOP = re.compile(r"[.!?]\s|[\u3002\uff01\uff1f\u061f\u0964]")
BREAK = re.compile(
    rf'["\u201c\u201d\u00ab\u00bb\u300c\u300d;\uff1b]|{FULL_STOP.pattern}'
)  # also around a quotation
SPACED = 3  # this many single letters in a row are one word


@dataclass(frozen=True)
class Token:
    letters: str  # in lower case, with look-alikes and accents folded
    written: str  # in lower case, but otherwise as it stands
    start: int
    end: int
    unspaced: bool = False  # it is one character of a script without spaces


@lru_cache(4096)
def _fold(character: str) -> str:
    if character.isascii():
        return character.lower()
    if character in LATIN:
        return LATIN[character]
    if re.match(SIGN, character):
        return unicodedata.normalize("NFD", character).replace("\u093c", "")  # many omit this dot
    if unicodedata.category(character) in ("Cf", "Mn", "Me") or character == "\u0640":
        return ""  # it is invisible, an accent, or Arabic's stretching stroke
    name = unicodedata.name(character, "")
    if re.search(r"(REGIONAL INDICATOR|(SQUARED|CIRCLED) LATIN).* LETTER \w$", name):
        return name[-1].lower()
    plain = "".join(c for c in unicodedata.normalize("NFKD", character) if not unicodedata.combining(c))
    if plain.isascii():
        return plain.lower() if character.isalnum() or len(plain) == 1 or "LATIN" in name else " "
    if "LATIN" in name:
        return anyascii(character).lower()
    if not name.startswith(SCRIPTS):
        return SHAPES.get(character, plain if name.startswith("ARABIC") else character)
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
    for lone, group in groupby(_pieces(text), lambda token: len(token.letters) == 1 and not token.unspaced):
        run = list(group)
        if lone and len(run) >= SPACED:
            letters, written = "".join(t.letters for t in run), "".join(t.written for t in run)
            run = [Token(letters, written, run[0].start, run[-1].end)]
        tokens += run
    return tokens


def script_of(word: str) -> str:
    """Return the script of most of a word's letters, such as "LATIN", or "" if it has none."""
    if word.isascii():
        return "LATIN" * any(map(str.isalpha, word))
    return mode([_script(letter) for letter in word if letter.isalpha()] or [""])


def runs_on(text: str, tokens: Sequence[Token], at: int) -> bool:
    """Tell whether token `at` and the next are in one sentence or quotation."""
    return 0 <= at < len(tokens) - 1 and not BREAK.search(text, tokens[at].end, tokens[at + 1].start)


def neighbours(text: str, tokens: Sequence[Token], run: range, most: int = 4) -> tuple[list[str], list[str]]:
    """Return the words before a run of tokens and those after it, within its sentence or quotation."""
    before = takewhile(lambda at: runs_on(text, tokens, at), range(run[0] - 1, run[0] - most - 1, -1))
    after = takewhile(lambda at: runs_on(text, tokens, at - 1), range(run.stop, run.stop + most))
    return [tokens[at].written for at in before][::-1], [tokens[at].written for at in after]


def as_written(tokens: Sequence[Token]) -> str:
    """Join tokens, with a space only where something stood between them."""
    gaps = (" " * (left.end < right.start) for left, right in pairwise(tokens))
    return "".join(gap + token.written for gap, token in zip(("", *gaps), tokens, strict=False))


@lru_cache(4096)
def _script(letter: str) -> str:
    name = unicodedata.name(unicodedata.normalize("NFKC", letter)[0], "").partition(" ")[0]
    return "KANA" if name.startswith(("HIRAGANA", "KATAKANA")) else name.replace("IDEOGRAPHIC", "CJK")


def _pieces(text: str) -> Iterator[Token]:
    folded, pieces = list(map(_fold, text)), []
    for run in UNSPACED_RUN.finditer(text):
        if not _is_fancy(run):
            folded[run.start() : run.end()] = " " * len(run[0])
            pieces += [Token(it, it, at, at + 1, True) for at, it in enumerate(run[0], run.start())]
    places = [place for place, letters in enumerate(folded) for _ in letters]
    for match in TOKEN.finditer("".join(folded)):
        start, end = places[match.start()], places[match.end() - 1] + 1
        letters = re.sub(r"--+|#+", lambda run: MASK * len(run[0]), match[0])
        pieces.append(Token(letters, unicodedata.normalize("NFC", text[start:end]).lower(), start, end))
    return iter(sorted(pieces, key=lambda token: token.start))


def _is_fancy(run: re.Match[str]) -> bool:
    """Tell whether characters of an unspaced script are part of a Latin word. A pair alone is just a word."""
    before, after = run.string[max(run.start() - 4, 0) : run.start()], run.string[run.end() : run.end() + 4]
    if not all(character in LATIN for character in run[0]):
        return bool(re.fullmatch("[a-z].[a-z]", before[-1:] + run[0] + after[:1]))
    return sum(_fold(it).isascii() and it.isalpha() for it in before + run[0] + after) > 2
