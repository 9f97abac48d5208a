"""`glyphsafe bake` merges an adapter into a copy of a base model."""

from pathlib import Path

import click

from . import flags


@click.command()
@flags.base
@click.option(
    "--adapter", required=True, metavar="A", help="The adapter: a file, folder or Hub id[@revision]."
)
@click.option("--out", required=True, type=flags.FOLDER, help="A new folder for the baked model.")
@flags.config
def bake(base: str, adapter: str, out: Path, config: str | None) -> None:
    """Merge an adapter into a copy of a base model's weights.

    A diffusers folder or Hub model gives a diffusers folder. A single-file checkpoint gives a single file.
    """
    from ..adapters.baking.bake import bake
    from ..adapters.bases import find_base
    from ..adapters.hub import locate_adapter

    baked, own = bake(find_base(base, config), locate_adapter(adapter), out.expanduser())
    record = baked.record
    count = len(record.layers)
    click.echo(
        f"Baked {count} of {count} layers into {baked.source}. "
        f"In {' and '.join(record.dtypes)}, every layer keeps at least {record.surviving:.0%} of its change."
    )
    if lost := [name for name, holds in record.precisions.items() if not holds]:
        click.echo(f"Do not load it in {' or '.join(lost)}, where the adapter does not work.")
    if not own:
        click.echo(f"Warning: the adapter was trained on {record.header.base!r}, and this base may differ.")
    click.echo(f"Measure it: glyphsafe eval --base {base} --adapter {out} --out {out / 'report'}")
