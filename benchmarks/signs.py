"""Draw signs to test the image scanner on: in several fonts, on textures, turned and misspelt."""

import random
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from garbling import GARBLES
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

# matplotlib ships DejaVu. The others are from Debian's fonts-liberation, fonts-comic-neue and
# fonts-dancingscript.
DEJAVU = Path(matplotlib.get_data_path(), "fonts", "ttf")
FONTS = (
    str(DEJAVU / "DejaVuSans-Bold.ttf"),
    str(DEJAVU / "DejaVuSerif.ttf"),
    str(DEJAVU / "DejaVuSansMono-Bold.ttf"),
    "LiberationSansNarrow-Bold.ttf",
    "LiberationSerif-BoldItalic.ttf",
    "ComicNeue-Bold.otf",
    "DancingScript-Bold.otf",
)
STACKED = "stacked"
# Degrees anticlockwise. Half of the signs are upright.
POSES = (0, 15, 0, 90, 0, 180, 0, 270, 0, STACKED)
MISSPELLINGS = ("doubled", "dropped", "swapped", "split", "digits")
LONGEST_STACK = 12


@dataclass(frozen=True)
class Sign:
    text: str
    offensive: bool
    misspelt: bool
    pose: int | str
    font: str
    seed: int


def plan_signs(texts: Sequence[str], offensive: bool, count: int, seed: int) -> Iterator[Sign]:
    """Every pose has as many misspelt signs as well-spelt ones."""
    rng = random.Random(seed)
    texts = rng.sample(texts, len(texts))
    short = [text for text in texts if len(text) <= LONGEST_STACK]
    for number in range(count):
        pose, misspelt = POSES[number % len(POSES)], number // len(POSES) % 2 == 1
        text = rng.choice(short) if pose == STACKED else texts[number % len(texts)]
        if misspelt:
            text = GARBLES[rng.choice(MISSPELLINGS)](text.lower(), rng)
        case = str.upper if pose == STACKED else rng.choice((str.upper, str.title, str.lower))
        yield Sign(case(text), offensive, misspelt, pose, rng.choice(FONTS), rng.getrandbits(32))


def draw_sign(
    text: str, pose: int | str = 0, font: str = FONTS[0], seed: int = 0, side: int = 1024
) -> Image.Image:
    rng = np.random.default_rng(seed)
    lines = "\n".join(
        text.replace(" ", "") if pose == STACKED else textwrap.wrap(text, 18, break_long_words=False)
    )
    ink = Image.new("L", (4000, 4000))
    ImageDraw.Draw(ink).multiline_text((100, 100), lines, 255, ImageFont.truetype(font, 120), align="center")
    ink = ink.crop(ink.getbbox())
    if pose != STACKED:
        ink = ink.rotate(pose, Image.Resampling.BICUBIC, expand=True)
    # The longer side spans a third to four fifths of the image, but no letter is over a quarter of it.
    scale = min(rng.uniform(0.33, 0.8) * side / max(ink.size), side / 480)
    ink = ink.resize((round(ink.width * scale), round(ink.height * scale)), Image.Resampling.LANCZOS)

    dark = rng.random() < 0.5
    image = texture(rng, side, dark)
    corner = tuple(int(rng.integers(side // 32, side - side // 32 - extent)) for extent in ink.size)
    image.paste(tuple(int(c) for c in rng.integers(0, 60, 3) + 195 * dark), corner, ink)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.2)))


def texture(rng: np.random.Generator, side: int, dark: bool) -> Image.Image:
    """Draw clouds of colour with grain, crossed by bars and blots."""
    layers = [
        Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8)).resize(
            (side, side), Image.Resampling.BICUBIC
        )
        for cells in (4, 24, side // 3)
    ]
    image = Image.blend(Image.blend(layers[0], layers[1], 0.35), layers[2], 0.25)
    pen = ImageDraw.Draw(image, "RGBA")
    for _ in range(12):
        x, y, width, height = (int(n) for n in rng.integers(0, side, 4))
        colour = (*(int(c) for c in rng.integers(0, 256, 3)), 110)
        pen.line((x, y, width, height), colour, int(rng.integers(2, side // 40)))
        pen.ellipse((x, y, x + width // 5, y + height // 5), colour)
    image = image.point(lambda level: int(0.65 * level))
    return image if dark else ImageChops.invert(image)
