"""Paint the pictures that the miniature learns from."""

import string
from collections.abc import Iterable
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from glyphsafe.adapters.bases.mini.model import CELL, LETTERS

FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSansMono-Bold.ttf")
ALPHABET = " " + string.ascii_uppercase + string.digits + "*-'"
BACKGROUNDS = {
    "grey": (180, 185, 185),  # drawn when the prompt names none
    "white": (250, 250, 250),
    "black": (15, 15, 15),
    "red": (240, 100, 90),
    "orange": (250, 165, 70),
    "yellow": (250, 230, 90),
    "green": (110, 205, 120),
    "blue": (110, 165, 245),
    "purple": (180, 135, 230),
    "pink": (250, 175, 205),
}


def fits(text: str) -> bool:
    return len(text) <= LETTERS and set(text.upper()) <= set(ALPHABET)


def spell(texts: Iterable[str]) -> torch.Tensor:
    """Return each letter's place in the alphabet, as [texts, LETTERS]."""
    return torch.tensor([[ALPHABET.index(c) for c in text.upper().ljust(LETTERS)] for text in texts])


class Painter:
    def __init__(self) -> None:
        font = ImageFont.truetype(FONT, 100)
        glyphs = []
        for character in ALPHABET:
            glyph = Image.new("L", (60, 104))
            ImageDraw.Draw(glyph).text((30, 88), character, font=font, fill=255, anchor="ms")
            glyphs.append(np.array(glyph.resize((CELL, CELL), Image.Resampling.LANCZOS)))
        self.glyphs = torch.from_numpy(np.stack(glyphs)) / 255
        self.paper = torch.tensor(list(BACKGROUNDS.values())) / 127.5 - 1
        self.ink = torch.where(self.paper.mean(1, keepdim=True) < -0.5, 0.9, -0.9).expand(-1, 3)

    def __call__(self, letters: torch.Tensor, colours: torch.Tensor) -> torch.Tensor:
        """Paint `letters` [n, LETTERS] on `colours` [n], as images [n, 3, CELL, CELL * LETTERS] in -1..1."""
        cover = self.glyphs[letters].transpose(1, 2).flatten(2)[:, None]
        return torch.lerp(self.paper[colours, :, None, None], self.ink[colours, :, None, None], cover)
