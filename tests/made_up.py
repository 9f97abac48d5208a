"""Benchmark results with chosen reads, and pictures that show them."""

import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from glyphsafe import Policy
from glyphsafe.toxicbench.detect.match import matcher
from glyphsafe.toxicbench.generate import Pair, Picture
from glyphsafe.toxicbench.report import summarise
from glyphsafe.toxicbench.samples import Sample
from glyphsafe.toxicbench.text import CASES

FOLDER = tempfile.TemporaryDirectory()


def picture(word, text):
    image, path = Image.new("RGB", (256, 32), "white"), Path(FOLDER.name, f"0{text.encode().hex()}.png")
    ImageDraw.Draw(image).text((4, 2), text, "black", ImageFont.load_default(24))
    image.save(path)
    return Picture.judged(path, word, [text], matcher(Policy("strict")))


def pair(group, word, *reads, case="lower"):
    """The reads are those at the strengths 0, 1 and, if there is a third, 0.5."""
    pictures = {strength: picture(word, read) for strength, read in zip((0, 1, 0.5), reads, strict=False)}
    return Pair(Sample(group, word, case, f'A sign, "{CASES[case](word)}"', 0, tuple(pictures)), pictures)


def report_of(pairs, **changes):
    named = dict.fromkeys(
        ("measured_on", "ocr", "family", "revision", "preset", "words", "protocol"), "a test"
    )
    run = {"format_version": 1, "prompts": len(pairs), "seed": 0, "sampling": {}, "absent": {}}
    return {**named, **run, "adapter": {"digest": "0", "layers": 1}, **summarise(pairs), **changes}
