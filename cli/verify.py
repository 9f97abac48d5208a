"""`glyphsafe verify` checks that an adapter fits a base."""

from pathlib import Path

import click

from . import flags


@click.command()
@click.argument("adapter", type=Path)
@flags.base
@flags.config
def verify(adapter: Path, base: str, config: str | None) -> None:
    """Check that every tensor of ADAPTER lands on a base.

    ADAPTER is the file, or the folder that holds it.
    """
    from ..adapters.apply import verify

    layers = verify(adapter, base, config=config)
    click.echo(f"{layers} of {layers} layers landed on {base}.")
