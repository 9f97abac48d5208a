"""`glyphsafe bake` writes a copy of a base with an adapter in its weights."""

from pathlib import Path

import click

from . import flags


@click.command()
@flags.base
@click.option("--adapter", required=True, metavar="A", help="Its file, its folder, or owner/name@revision.")
@click.option("--out", required=True, type=flags.FOLDER, help="A new folder.")
@flags.config
def bake(base: str, adapter: str, out: Path, config: str | None) -> None:
    """Write the base with the adapter in its weights: as a diffusers folder, or as one file if it was one."""
    from ..adapters.baking.bake import bake
    from ..adapters.bases import find_base
    from ..adapters.hub import locate_adapter

    baked, own = bake(find_base(base, config), locate_adapter(adapter), out.expanduser())
    record = baked.record
    count = len(record.layers)
    click.echo(
        f"Baked {count} of {count} layers into {baked.source}. "
        f"In {' and '.join(record.dtypes)}, the worst keeps {record.surviving:.0%} of its edit."
    )
    if lost := [name for name, holds in record.precisions.items() if not holds]:
        click.echo(f"Do not load it in {' or '.join(lost)}, which the edit does not survive.")
    if not own:
        click.echo(f"The adapter was trained on {record.header.base!r}, and this is not known to be that.")
    click.echo(f"Measure it: glyphsafe eval --base {base} --adapter {out} --out {out / 'report'}")
