"""`python tools/train_miniature.py` trains a miniature."""

from pathlib import Path

import click

from glyphsafe.adapters.bases.base import MINI, MINI_LLM
from glyphsafe.core.errors import GlyphsafeError
from glyphsafe.toxicbench.words.folder import read_folder
from miniatures.llm.prompts import load_templates, vocabulary
from miniatures.llm.recipe import Schedule, train_mini_llm
from miniatures.recipe import train_miniature


@click.command(context_settings={"show_default": True})
@click.option("--base", type=click.Choice([MINI, MINI_LLM]), default=MINI, help="Which miniature.")
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--prompts", type=Path, help=f"For {MINI_LLM}: a file of natural prompts that quote a text.")
@click.option("--work", type=Path, required=True, help="Folder for caches, checkpoints and the weights.")
@click.option("--steps", type=click.IntRange(1), default=8000, help=f"For {MINI}'s transformer.")
@click.option("--vae-steps", type=click.IntRange(40), default=4000, help=f"For {MINI}, whose VAE both use.")
@click.option(
    "--text-steps", type=click.IntRange(1), default=Schedule.text_steps, help=f"For {MINI_LLM}'s text blocks."
)
@click.option("--llm-steps", type=click.IntRange(1), default=Schedule.steps, help="And then for all of it.")
@click.option("--bf16", is_flag=True, help="Nearly twice as fast on a CPU with bfloat16; slower on others.")
@click.option("--compile", "compiled", is_flag=True, help=f"For {MINI_LLM}: faster, with a C++ compiler.")
def main(
    base: str,
    words: Path,
    prompts: Path | None,
    work: Path,
    steps: int,
    vae_steps: int,
    text_steps: int,
    llm_steps: int,
    bf16: bool,
    compiled: bool,
) -> None:
    """Train a miniature. Run it again to resume."""
    try:
        folder = read_folder(words)
        if base == MINI:
            click.echo(train_miniature(folder, work, steps, vae_steps, bf16))
        elif not prompts:
            raise GlyphsafeError(f"{MINI_LLM} learns from natural prompts: name their file with --prompts.")
        else:
            schedule = Schedule(text_steps, llm_steps, bf16, compiled)
            click.echo(train_mini_llm(vocabulary(folder), load_templates(folder, prompts)[0], work, schedule))
    except GlyphsafeError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
