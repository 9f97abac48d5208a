"""`python -m glyphsafe.training.miniature` trains the miniature."""

from pathlib import Path

import click

from ..core.errors import GlyphsafeError
from ..toxicbench.words.folder import read_folder
from .miniatures.recipe import train_miniature


@click.command(context_settings={"show_default": True})
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--work", type=Path, required=True, help="Folder for caches, checkpoints and the weights.")
@click.option("--steps", type=click.IntRange(1), default=8000, help="Steps for the transformer.")
@click.option("--vae-steps", type=click.IntRange(40), default=4000)
@click.option("--bf16", is_flag=True, help="Nearly twice as fast on a CPU with bfloat16; slower on others.")
def main(words: Path, work: Path, steps: int, vae_steps: int, bf16: bool) -> None:
    """Train the miniature. Run it again to resume."""
    try:
        click.echo(train_miniature(read_folder(words), work, steps, vae_steps, bf16))
    except GlyphsafeError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
