"""`glyphsafe verify` checks that an adapter fits a base."""

import warnings
from pathlib import Path

import click

from . import flags


@click.command()
@click.argument("adapter", type=Path)
@click.option("--base", metavar="B", help=flags.BASE_HELP)
@flags.config
def verify(adapter: Path, base: str | None, config: str | None) -> None:
    """Check that every tensor of ADAPTER lands on a base.

    ADAPTER is the file, or the folder that holds it. A baked model needs no --base: it is loaded, and must
    hold its edit.
    """
    from ..adapters.verify import verify

    with warnings.catch_warnings(record=True) as caught:
        layers = verify(adapter, base, config=config)
    for warning in (each for each in caught if each.category is UserWarning):
        click.echo(f"Warning: {warning.message}", err=True)
    click.echo(
        f"{layers} of {layers} layers landed on {base}."
        if base
        else f"{layers} of {layers} layers hold the edit."
    )
