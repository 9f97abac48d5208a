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
    """Check that every layer of an adapter loads on a base model.

    ADAPTER is the adapter's file, or the folder that holds it. Two kinds need no --base: mini and mini-llm,
    which name the adapters that ship with glyphsafe, and a baked model, which is checked to still contain
    its adapter.
    """
    from ..adapters.baking.baked import find_baked
    from ..adapters.verify import verify

    with warnings.catch_warnings(record=True) as caught:
        layers = verify(adapter, base, config=config)
    for warning in (each for each in caught if each.category is UserWarning):
        click.echo(f"Warning: {warning.message}", err=True)
    outcome = (
        f"loaded on {base or adapter}" if base or not find_baked(adapter) else "contain the baked adapter"
    )
    click.echo(f"{layers} of {layers} layers {outcome}.")
