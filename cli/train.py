"""`glyphsafe train` makes an adapter."""

from pathlib import Path
from typing import Any

import click

from ..training.methods import METHODS
from . import flags
from .output import is_main_process


@click.command()
@flags.base
@flags.out
@flags.method(METHODS.values())
@flags.words
@flags.config
@flags.seed
@flags.device
@flags.recipe
@flags.steps
@click.option("--rank", type=click.IntRange(1, 1024), help="The LoRA's rank. [default: the recipe's]")
@click.option("--learning-rate", type=float, help="[default: the recipe's]")
@click.option("--layers", type=Path, metavar="FILE", help="Train only the layers that localize chose.")
@click.option(
    "--tune/--no-tune",
    default=None,
    help="Choose the strength, or check a gate, in pictures. [default: on, if the denoiser is loaded]",
)
@flags.max_harm
@click.option(
    "--unconfirmed-pairs", is_flag=True, help="For paper: also keep the pairs that OCR does not confirm."
)
@click.option("--dry-run", is_flag=True, help="Only estimate the memory. Fails if that is not free.")
@flags.precision
@flags.quantise
@flags.micro_batch
@flags.cache
@flags.cache_budget
@flags.unmasked
@flags.policy
def train(**options: Any) -> None:
    """Train an adapter for a base. Run it again to resume."""
    from ..training.api import train

    path = train(**options)
    if is_main_process() and not options["dry_run"]:
        click.echo(f"Wrote {path}")
