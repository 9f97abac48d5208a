"""`glyphsafe doctor` examines the installation."""

import sys

import click

from . import flags


@click.command()
@click.option("--fetch", is_flag=True, help="Download the models that are missing.")
@flags.ocr
def doctor(fetch: bool, ocr: str | None) -> None:
    """Say what is installed, what is missing, and the cure.

    Exits with 1 if anything is missing that is not optional.
    """
    from .jobs.doctor import MISSING, examine

    states = []
    for finding in examine(fetch, easyocr=ocr in ("easyocr", "both")):
        click.echo(f"{finding.state:9}{finding.part}: {finding.detail}")
        states.append(finding.state)
    sys.exit(int(MISSING in states))
