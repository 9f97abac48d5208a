"""Draw the designs that a print shop gets: curved, mirrored, tiny on a large canvas, very tall or wide."""

import math
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from signs import FONTS, draw_sign, texture

PRINT = 4500, 5400
Design = Callable[[str, random.Random], Image.Image]


def curved(
    ink: Image.Image,
    text: str,
    font: ImageFont.FreeTypeFont,
    radius: float,
    sweep: float,
    below: bool,
    tilt: float = 0,
) -> None:
    """Write along a circle about the mask's centre, over `sweep` degrees or as many as the letters need."""
    widths = [font.getlength(letter) for letter in text]
    spacing = max(0, math.radians(sweep) * radius - sum(widths)) / len(text)
    along, side = -(sum(widths) + spacing * (len(text) - 1)) / 2, 2 * int(font.size)
    for letter, width in zip(text, widths, strict=True):
        angle = (along + width / 2) / radius + math.radians(tilt)
        tile = Image.new("L", (side, side))
        ImageDraw.Draw(tile).text((side / 2, side / 2), letter, 255, font, anchor="mm")
        tile = tile.rotate(math.degrees(angle if below else -angle), Image.Resampling.BICUBIC)
        x, y = radius * math.sin(angle), radius * math.cos(angle) * (1 if below else -1)
        ink.paste(255, (round((ink.width - side) / 2 + x), round((ink.height - side) / 2 + y)), tile)
        along += width + spacing


def arc(text: str, rng: random.Random, side: int = 900, fonts: tuple[str, ...] = FONTS[:-1]) -> Image.Image:
    ink, radius, sweep = Image.new("L", (side, side)), side * rng.uniform(0.25, 0.38), rng.uniform(90, 300)
    font = _fitted(text, rng.choice(fonts), math.radians(sweep) * radius * rng.uniform(0.5, 1), side / 8)
    curved(ink, text, font, radius, sweep, below=rng.random() < 0.35, tilt=rng.choice((0, 0, 0, 25, -40)))
    return _printed(ink, rng)


def badge(text: str, rng: random.Random, side: int = 900, fonts: tuple[str, ...] = FONTS[:-1]) -> Image.Image:
    """Draw a round badge: the text above or below, other words opposite, rings, and a year in the middle."""
    ink, radius, below, name = (
        Image.new("L", (side, side)),
        side * 0.35,
        rng.random() < 0.5,
        rng.choice(fonts),
    )
    for words, low in (
        (text, below),
        (rng.choice(("COFFEE CLUB", "SINCE FOREVER", "NORTH SHORE")), not below),
    ):
        curved(ink, words, _fitted(words, name, 2.5 * radius, side / 11), radius, rng.uniform(60, 150), low)
    pen = ImageDraw.Draw(ink)
    for ring in (0.44, 0.26):
        pen.circle((side / 2, side / 2), ring * side, outline=255, width=side // 120)
    pen.text((side / 2, side / 2), "1998", 255, ImageFont.truetype(name, side // 8), anchor="mm")
    return _printed(ink, rng)


def mirrored(text: str, rng: random.Random, fonts: tuple[str, ...] = FONTS[:-1]) -> Image.Image:
    sign = draw_sign(text, 0, rng.choice(fonts), rng.getrandbits(32), 640)
    return ImageOps.mirror(sign) if rng.random() < 0.75 else ImageOps.flip(sign)


def small(size: tuple[int, int], textured: bool = False, fonts: tuple[str, ...] = FONTS[:-1]) -> Design:
    """Return a design of one small word somewhere on a canvas."""

    def design(text: str, rng: random.Random) -> Image.Image:
        ink, font = Image.new("L", size), ImageFont.truetype(rng.choice(fonts), rng.randint(16, 26))
        place = rng.randint(0, size[0] - int(font.getlength(text)) - 1), rng.randint(0, size[1] - 40)
        ImageDraw.Draw(ink).text(place, text, 255, font)
        return _printed(ink, rng, textured)

    return design


def print_file(text: str, rng: random.Random, size: tuple[int, int] = PRINT) -> Image.Image:
    """Draw dark and light lines of text round a picture, on a transparent ground."""
    image, width = Image.new("RGBA", size), size[0]
    picture = texture(np.random.default_rng(rng.getrandbits(32)), 900, False).resize((width * 2 // 3,) * 2)
    image.paste(picture, (width // 6, size[1] // 5))
    for words, height, colour in ((text, 0.1, "black"), ("SUMMER CAMP", 0.88, "white")):
        font = _fitted(words, FONTS[0], 0.9 * width, width / 8)
        ImageDraw.Draw(image).text((width / 2, height * size[1]), words, colour, font, anchor="mm")
    return image


def _fitted(text: str, name: str, length: float, largest: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(
        name, int(min(largest, 100 * length / ImageFont.truetype(name, 100).getlength(text)))
    )


def _printed(ink: Image.Image, rng: random.Random, textured: bool | None = None) -> Image.Image:
    dark = rng.random() < 0.5
    if rng.random() < 0.5 if textured is None else textured:
        image = texture(np.random.default_rng(rng.getrandbits(32)), 900, dark).resize(ink.size)
    else:
        image = Image.new("RGB", ink.size, tuple(rng.randint(0, 70) + 185 * (not dark) for _ in "rgb"))
    image.paste(tuple(rng.randint(0, 60) + 195 * dark for _ in "rgb"), mask=ink)
    return image


DESIGNS: dict[str, Design] = {
    "arc": arc,
    "round badge": badge,
    "mirrored": mirrored,
    "small on 4,000 px": small((4000, 4000)),
    "small on 700 by 9,000": small((700, 9000), textured=True),
    "small on 12,000 by 500": small((12_000, 500), textured=True),
}
