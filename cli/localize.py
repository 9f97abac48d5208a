"""`glyphsafe localize` finds the layers that draw text."""

from typing import Any

import click

from . import flags
from .output import is_main_process


@click.command()
@flags.base
@click.option(
    "--out",
    type=flags.FOLDER,
    default="localized",
    show_default=True,
    help="The folder to write in.",
)
@flags.words
@flags.config
@click.option(
    "--limit", type=int, help="How many pairs of prompts to try. [default: 8, or 32 on a small base]"
)
@flags.seed
@flags.device
@flags.cache
def localize(**options: Any) -> None:
    """Find the attention layers that control the text.

    Each prompt is generated while one layer reads a prompt with another word (activation patching). Pass the
    result to `train --layers`.
    """
    from rich.console import Console

    from ..training.localize.display import layers_table
    from ..training.localize.search import FILE, PLOT, localize

    result = localize(**options)
    if is_main_process():
        Console().print(layers_table(result))
        click.echo(f"Wrote {options['out'] / PLOT}, and {options['out'] / FILE} for `train --layers`.")
