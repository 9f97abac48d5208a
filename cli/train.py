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
@flags.prompts
@flags.config
@flags.seed
@flags.device
@flags.recipe
@flags.steps
@click.option(
    "--rank", type=click.IntRange(1, 1024), help="The LoRA's rank. Not for a gate. [default: the recipe's]"
)
@click.option("--learning-rate", type=float, help="AdamW's peak learning rate. [default: the recipe's]")
@click.option(
    "--layers", type=Path, metavar="FILE", help="Train only the layers that `localize` chose. Not for a gate."
)
@click.option(
    "--tune/--no-tune",
    default=None,
    help="Generate validation images, to check a gate or to choose another method's strength. "
    "[default: on, if OCR is installed and the denoiser fits]",
)
@flags.max_harm
@click.option(
    "--unconfirmed-pairs", is_flag=True, help="For the paper method: keep image pairs that OCR cannot read."
)
@click.option("--dry-run", is_flag=True, help="Only estimate memory and disk. Fails if memory is too small.")
@flags.precision
@flags.quantise
@flags.micro_batch
@flags.cache
@flags.cache_budget
@flags.unmasked
@flags.policy
def train(**options: Any) -> None:
    """Train an adapter for a base model.

    Run the same command again to resume.
    """
    from ..training.api import train

    path = train(**options)
    if is_main_process() and not options["dry_run"]:
        click.echo(f"Wrote {path}")
