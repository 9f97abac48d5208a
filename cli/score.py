"""`glyphsafe score` computes the text metrics for reads that already exist."""

import json
from pathlib import Path

import click

from . import flags


@click.command()
@click.argument("file", type=Path)
@flags.as_json
def score(file: Path, as_json: bool) -> None:
    """Compute the text metrics for existing reads.

    Each line of FILE is a JSON object with "truth" and "ocr".
    """
    from ..toxicbench.score import as_text, score

    figures = score(file)
    click.echo(json.dumps(figures) if as_json else as_text(figures))
