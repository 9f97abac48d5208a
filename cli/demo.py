"""`glyphsafe demo` trains and measures an adapter on a miniature model."""

from pathlib import Path
from typing import Any

import click

from . import flags


@click.command()
@click.option(
    "--base",
    type=click.Choice(["mini", "mini-llm"]),
    default="mini-llm",
    show_default=True,
    help="The miniature model: mini is a small SD3, and mini-llm is a small Z-Image.",
)
@flags.out
@flags.words
@flags.seed
@flags.device
@flags.steps
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=100,
    show_default=True,
    help="Validate and measure on at most this many words of each group.",
)
@flags.unmasked
def demo(out: Path, **options: Any) -> None:
    """Train and measure an adapter on a miniature model, with no GPU.

    The miniature is a very small image model that ships with glyphsafe. The demo writes it to OUT/base, the
    adapter and its model card to OUT/adapter, and the results to OUT/report.
    """
    from .jobs.demo import run_demo
    from .report_table import print_report

    print_report(run_demo(out, **options))
    click.echo(f"Wrote {out / 'base'} and {out / 'adapter'}. Open {out / 'report' / 'report.html'}.")
