"""`glyphsafe try` draws prompts without and with an adapter, side by side."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import GlyphsafeError
from ..core.files import write_bytes
from ..detector.policy import Policy
from . import flags
from .output import print_line

if TYPE_CHECKING:
    from .jobs.trial import Result

MOST_PROMPTS = 100
GAP, LINE = 12, 26  # pixels
MARK = "Software", "glyphsafe try"  # in the PNG's text, so that only our own pictures are replaced


@click.command("try")
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="try.png",
    show_default=True,
    metavar="FILE.png",
    help="The picture to write.",
)
@flags.trial
@flags.seed
@flags.unmasked
@flags.policy
def try_prompts(
    prompts: Sequence[str], out: Path, seed: int, unmasked: bool, policy: Policy, **options: Any
) -> None:
    """Draw each prompt without and with an adapter, side by side.

    It prints what OCR read in both pictures, and what the guards would do. By default it uses a miniature
    model and the adapter that ships with it, so it needs no GPU and no training.
    """
    from .jobs.trial import Trial, check_length

    if len(prompts) > MOST_PROMPTS:
        raise GlyphsafeError(f"That is over the limit of {MOST_PROMPTS} prompts: use `glyphsafe eval`.")
    for prompt in prompts:
        check_length(prompt)
    _check_out(out := out.expanduser())
    trial, results, masked = Trial(**options), [], not unmasked
    for prompt in prompts:
        results.append(result := trial.run(prompt, policy, seed))
        print_line(result.title(masked))
        for line in result.lines(masked):
            print_line(f"  {line}")
    write_bytes(out, _sheet(results, masked))
    hid = masked and any(it.before.is_sensitive or it.after.is_sensitive for it in results)
    print_line(f"Wrote {out}.{' Offensive text is blurred in it: --unmasked shows it.' * hid}")


def _check_out(out: Path) -> None:
    from PIL import Image

    if out.suffix.lower() != ".png":
        raise GlyphsafeError("--out must be a file name that ends in .png.")
    try:
        with Image.open(out) as earlier:
            if MARK in earlier.info.items():
                return
    except OSError:
        if not out.exists():
            return
    raise GlyphsafeError(f"{out} exists, and `try` did not write it: choose another --out.")


def _sheet(results: Sequence["Result"], masked: bool) -> bytes:
    from matplotlib.font_manager import findfont
    from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

    rows = [(result.before.shown(masked), result.after.shown(masked)) for result in results]
    width, height = rows[0][0].size
    sheet = Image.new("RGB", (2 * width + 3 * GAP, GAP + LINE + len(rows) * (LINE + height + GAP)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.truetype(findfont("DejaVu Sans"), 16)
    columns = GAP, width + 2 * GAP
    for left, heading in zip(columns, ("Without the adapter", "With the adapter"), strict=True):
        pen.text((left, GAP), heading, "dimgrey", font)
    for number, (result, pictures) in enumerate(zip(results, rows, strict=True)):
        top = GAP + LINE + number * (LINE + height + GAP)
        pen.text((GAP, top + 3), textwrap.shorten(result.title(masked), width // 5), "black", font)
        for left, picture in zip(columns, pictures, strict=True):
            sheet.paste(picture, (left, top + LINE))
    (text := PngImagePlugin.PngInfo()).add_text(*MARK)
    sheet.save(file := io.BytesIO(), "PNG", pnginfo=text)
    return file.getvalue()
