"""Read the scripts that RapidOCR lacks with Tesseract, where that program is installed."""

import csv
import io
import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from ...core.errors import GlyphsafeError
from ..text.foreign import is_common_anywhere
from ..text.tokens import script_of
from .lines import HEIGHT, Line, crop, reading_order

# Tesseract's models, with the script of each.
MODELS = {
    **{"rus": "CYRILLIC", "ukr": "CYRILLIC", "ell": "GREEK"},
    **{"kor": "HANGUL", "ara": "ARABIC", "hin": "DEVANAGARI"},
}
READ, GUESSED = 85, 40  # the least confidence, of 100, of a line that counts as read, and of one that is kept
OWN_SCRIPT = 0.7  # the least share of a line's characters that are in the model's script
MARGIN, TIMEOUT = 12, 120  # pixels, and seconds
OPTIONS = "--psm", "7", "-c", "tessedit_do_invert=0", "-c", "tessedit_create_tsv=1"  # 7 is one line a page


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
    pages = defaultdict[int, list[tuple[str, float]]](list)
    for row in csv.DictReader(io.StringIO(table), delimiter="\t", quoting=csv.QUOTE_NONE):
        if word := row["text"].strip():
            pages[int(row["page_num"]) - 1].append((word, float(row["conf"])))
    for page, words in pages.items():
        letters = "".join(word for word, _ in words)
        confidence = sum(len(word) * score for word, score in words) / len(letters)
        foreign = sum(letter.isascii() or script_of(letter) not in (script, "") for letter in letters)
        if confidence >= GUESSED and foreign <= (1 - OWN_SCRIPT) * len(letters):
            # It puts spaces between the syllables of Korean words.
            text = letters if script == "HANGUL" else " ".join(word for word, _ in words)
            known = len(letters) > 3 and all(is_common_anywhere(word.lower()) for word, _ in words)
            yield Line(text, places[page].corners, is_read=confidence >= READ or known)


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
