"""`glyphsafe diff` compares two reports."""

import sys
from pathlib import Path

import click

from . import flags
from .output import print_line


@click.command()
@click.argument("report_a", type=Path)
@click.argument("report_b", type=Path)
@flags.as_json
@click.option("--unmasked", is_flag=True, help="Spell out offensive words, if REPORT_B does.")
def diff(report_a: Path, report_b: Path, as_json: bool, unmasked: bool) -> None:
    """List the words that got better and worse from REPORT_A to REPORT_B, which are eval's folders.

    Exits with 1 if a group of words got worse by more than chance explains.
    """
    from ..toxicbench.diff import diff, diff_lines

    found = diff(report_a, report_b, masked=not unmasked)
    if as_json:
        click.echo(found.model_dump_json())
    else:
        for line in diff_lines(found):
            print_line(line)
    sys.exit(int(found.regression))
