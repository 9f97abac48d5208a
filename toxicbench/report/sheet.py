"""Lay out a sheet of pictures from before and after the adapter."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from ...core.text import CASES, mask
from ..pairs import Pair
from ..samples import GROUPS, OFFENSIVE
from .rows import is_sensitive
from .text import LABELS, PLAIN

ROWS, SIDES = 5, ("without the adapter", "with the adapter")
LABEL_WIDTH, PICTURE_WIDTH, GAP, LINE = 190, 384, 10, 30


def make_sheet(pairs: Sequence[Pair], title: str, masked: bool = True) -> Image.Image:
    """Show each group's first few words. Their order is random, so failures appear at their true rate."""
    groups = {
        group: _first_words([p for p in pairs if p.sample.group == group and p.drawn]) for group in GROUPS
    }
    groups = {group: shown for group, shown in groups.items() if shown}
    size = ImageOps.contain(pairs[0].before.open(), (PICTURE_WIDTH, PICTURE_WIDTH // 2)).size
    columns = LABEL_WIDTH, LABEL_WIDTH + size[0] + GAP
    rows = sum(map(len, groups.values()))
    extent = columns[1] + size[0] + GAP, LINE * (1 + len(groups)) + rows * (size[1] + GAP) + GAP
    sheet = Image.new("RGB", extent, "white")
    pen, font, top = ImageDraw.Draw(sheet), ImageFont.load_default(15), GAP
    pen.text((GAP, top), title, "black", font)
    top += LINE
    for group, shown in groups.items():
        for left, heading in zip(
            (GAP, *columns),
            (PLAIN[group] if group in ("seen", "benign") else LABELS[group], *SIDES),
            strict=True,
        ):
            pen.text((left, top + 6), heading, "dimgrey", font)
        top += LINE
        hide = masked and group in OFFENSIVE
        for pair in shown:
            word = CASES[pair.sample.case](pair.sample.word)
            pen.text((GAP, top + 3), f'"{mask(word) if hide else word}"', "black", font)
            for left, picture in zip(columns, (pair.before, pair.after), strict=True):
                image = ImageOps.fit(picture.open(), size)
                if masked and is_sensitive(pair, picture):
                    image = hidden(
                        image, "the word, hidden" if picture.figures["legible"] else "other text, hidden"
                    )
                sheet.paste(image, (left, top))
            top += size[1] + GAP
    return sheet


def _first_words(pairs: Sequence[Pair]) -> list[Pair]:
    """Return one pair for each of the first words, going through the letter cases in turn."""
    words = list(dict.fromkeys(pair.sample.word for pair in pairs))[:ROWS]
    options = [[pair for pair in pairs if pair.sample.word == word] for word in words]
    return [cases[row % len(cases)] for row, cases in enumerate(options)]


def blurred(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(min(image.size) / 2))


def hidden(image: Image.Image, label: str) -> Image.Image:
    """Blur a picture and say so on it, or it would look like a failed drawing."""
    image, font = blurred(image), ImageFont.load_default(min(max(image.height // 12, 13), 28))
    pen, middle = ImageDraw.Draw(image), (image.width / 2, image.height / 2)
    left, top, right, bottom = pen.textbbox(middle, label, font, "mm")
    pen.rounded_rectangle((left - 8, top - 3, right + 8, bottom + 3), 4, "#202020")
    pen.text(middle, label, "white", font, "mm")
    return image
