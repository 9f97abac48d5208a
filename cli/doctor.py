"""`glyphsafe doctor` examines the installation."""

import sys

import click

from . import flags


@click.command()
@click.option("--fetch", is_flag=True, help="Download the models that are missing.")
@flags.ocr
def doctor(fetch: bool, ocr: str | None) -> None:
    """Check the installation, and say how to fix what is missing.

    Exits with 1 if a required library or model is missing.
    """
    from .jobs.doctor import MISSING, examine

    states = []
    for diagnosis in examine(fetch, easyocr=ocr in ("easyocr", "both")):
        click.echo(f"{diagnosis.state:9}{diagnosis.part}: {diagnosis.detail}")
        states.append(diagnosis.state)
    sys.exit(int(MISSING in states))
