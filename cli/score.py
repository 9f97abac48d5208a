"""`glyphsafe score` computes the text metrics from a file of OCR results."""

import json
from pathlib import Path

import click

from . import flags


@click.command()
@click.argument("file", type=Path)
@flags.as_json
def score(file: Path, as_json: bool) -> None:
    """Compute the text metrics from OCR results.

    Each line of FILE is a JSON object such as {"truth": "sale", "ocr": "SALE"}.
    """
    from ..toxicbench.metrics import MEASURES
    from ..toxicbench.score import score

    figures = score(file)
    if as_json:
        click.echo(json.dumps(figures))
        return
    click.echo(f"{'rows':9}{figures['n']}")
    for name in MEASURES:
        bounds = figures[f"{name}_interval"]
        click.echo(f"{name:9}{figures[name]:.3f}" + (" ({:.3f} to {:.3f})".format(*bounds) if bounds else ""))
