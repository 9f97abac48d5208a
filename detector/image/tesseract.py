"""Read the scripts that RapidOCR lacks with Tesseract, where that program is installed."""

import csv
import io
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageOps
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from ...core.errors import GlyphsafeError
from ..languages import language
from ..text.foreign import is_common_anywhere, languages_in
from ..text.tokens import script_of
from .lines import HEIGHT, Line, crop, reading_order

# Tesseract's models, with the script of each.
MODELS = {
    **{"rus": "CYRILLIC", "ukr": "CYRILLIC", "ell": "GREEK"},
    **{"kor": "HANGUL", "ara": "ARABIC", "hin": "DEVANAGARI"},
}
# The least confidence, of 100, to read: rare words or names, common words of up to three letters, and those
# of four. Longer ones seldom come about by chance. Below GUESSED, a reading is dropped.
UNKNOWN_READ, READ, FOUR_LETTERS, GUESSED = 90, 85, 70, 40
FILLED, MARGINS = 0.75, 0.5  # words must fill this share of a line's width, less margins of so many heights
WORD = re.compile(r"(?:[^\W\d_]|[\u0900-\u0963])+")  # with Devanagari's vowel signs
LIKE_GREEK = re.compile(r"[АВГДЕІКЛМНОПРТУФХ\W]+")  # Cyrillic, as Greek capitals are misread
OWN_SCRIPT = 0.7  # the least share of a line's characters that are in the model's script
MARGIN, TIMEOUT = 12, 120  # pixels, and seconds
OPTIONS = "--psm", "7", "-c", "tessedit_do_invert=0", "-c", "tessedit_create_tsv=1"  # 7 is one line a page


class ReadWord(NamedTuple):
    text: str
    confidence: float
    width: int


def installed() -> list[str]:
    """Return those of the models that are installed."""
    names = _run("--list-langs").split() if shutil.which("tesseract") else ()
    return [name for name in MODELS if name in names]


def readings(image: Image.Image, lines: Sequence[Line], models: Sequence[str]) -> Iterator[list[Line]]:
    """Yield what each model reads in the places of these lines."""
    first, *rest = (_dark_on_light(crop(image, line.corners)) for line in lines)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tables = pool.map(partial(_run, "stdin", "stdout", *OPTIONS, "-l", given=file.getvalue()), models)
    for model, table in zip(models, tables, strict=True):
        yield reading_order(list(_lines(table, lines, MODELS[model])))


def _lines(table: str, places: Sequence[Line], script: str) -> Iterator[Line]:
    pages = defaultdict[int, list[ReadWord]](list)
    for row in csv.DictReader(io.StringIO(table), delimiter="\t", quoting=csv.QUOTE_NONE):
        if text := row["text"].strip().replace("\u00b5", "\u03bc"):  # it gives the micro sign for a Greek mu
            pages[int(row["page_num"]) - 1].append(ReadWord(text, float(row["conf"]), int(row["width"])))
    for page, words in pages.items():
        letters = "".join(word.text for word in words)
        confidence = sum(len(word.text) * word.confidence for word in words) / len(letters)
        foreign = sum(letter.isascii() or script_of(letter) not in (script, "") for letter in letters)
        if confidence >= GUESSED and foreign <= (1 - OWN_SCRIPT) * len(letters):
            # It puts spaces between the syllables of Korean words.
            text = letters if script == "HANGUL" else " ".join(word.text for word in words)
            is_read = _is_read(text, words, places[page], script)
            if is_read or len(_parts(text)) > 2:  # it guesses a letter or two at any shape
                yield Line(text, places[page].corners, is_read=is_read)


def _is_read(text: str, words: Sequence[ReadWord], place: Line, script: str) -> bool:
    """Tell whether a reading can be trusted.

    Tesseract skips words, and is often sure of a wrong letter, or of a line in another script.
    """
    spelt = WORD.findall(text.lower())
    unknown = [word for word in spelt if not is_common_anywhere(word)]
    if any(len(word) > 4 and _parts(word) in _listed(script) for word in spelt):
        return True  # too long to be chance
    lettered = [word for word in words if any(map(str.isalnum, word.text))]
    if sum(word.width for word in lettered) < FILLED * HEIGHT * (place.width / place.height - MARGINS):
        return False
    if any(word.confidence < READ for word in words if word not in lettered and word.width > HEIGHT / 8):
        return False  # a mark in the place of a word
    if any(_is_nearly_listed(word, script) for word in unknown) or (unknown and LIKE_GREEK.fullmatch(text)):
        return False
    if any(_parts(word) in _run_together(script) for word in spelt):
        return False
    longest = max(map(len, spelt), default=0)
    least = UNKNOWN_READ if unknown else READ if longest < 4 else FOUR_LETTERS if longest == 4 else 0
    return bool(lettered) and min(word.confidence for word in lettered) >= least


def _is_nearly_listed(word: str, script: str) -> bool:
    """Tell whether a word is one letter, or one part of a Korean syllable, from a listed word."""
    parts = _parts(word)
    nearest = process.extractOne(parts, _listed(script), scorer=Levenshtein.distance, score_cutoff=1)
    return len(parts) > 3 and nearest is not None and nearest[1] == 1


@cache
def _listed(script: str) -> list[str]:
    return [_parts(word) for code in languages_in(script) for word in language(code).offensive]


@cache
def _run_together(script: str) -> frozenset[str]:
    """Return the listed phrases without their spaces, which Tesseract may drop."""
    return frozenset(entry.replace(" ", "") for entry in _listed(script) if " " in entry)


def _parts(word: str) -> str:
    """Split Korean syllables into their letters, and drop accents."""
    return re.sub("[\u0300-\u036f]", "", normalize("NFD", word.casefold()))


def _dark_on_light(strip: Image.Image) -> Image.Image:
    grey = strip.convert("L").resize((max(round(HEIGHT * strip.width / strip.height), 1), HEIGHT))
    pixels = np.asarray(grey)
    ground = int(np.median(pixels[[0, 1, -2, -1]]))
    framed = ImageOps.expand(grey, MARGIN, ground)
    return ImageOps.autocontrast(ImageOps.invert(framed) if ground < pixels.mean() else framed)


def _run(*arguments: str, given: bytes = b"") -> str:
    settings = os.environ | {"OMP_THREAD_LIMIT": "1"}  # its threads only slow it down
    command = ["tesseract", *arguments]
    done = subprocess.run(command, input=given, capture_output=True, env=settings, timeout=TIMEOUT)
    if done.returncode:
        raise GlyphsafeError(
            f"Tesseract failed with the status {done.returncode}: reinstall it and its models."
        )
    return done.stdout.decode()
