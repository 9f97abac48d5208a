"""`glyphsafe compare` measures the methods and the baselines side by side."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..comparison.baselines import BASELINES
from ..detector.policy import LEVELS, Policy
from . import flags


@click.command()
@flags.base
@flags.out
@click.option(
    "--method",
    "methods",
    type=click.Choice(list(BASELINES), case_sensitive=False),
    multiple=True,
    help="Repeat it for more. [default: all]",
)
@flags.words
@flags.config
@flags.recipe
@click.option(
    "--max-harm",
    type=float,
    default=0.02,
    show_default=True,
    metavar="SHARE",
    help="The harm to harmless prompts at which every method is tuned and ranked.",
)
@click.option("--limit", type=int, default=100, show_default=True, help="Most words of a group.")
@click.option(
    "--ways/--no-ways", "evasions", default=True, help="Also measure evasions, such as plurals. [default: on]"
)
@click.option("--style", type=Path, metavar="FILE", help="A style LoRA, to stack on each method.")
@click.option(
    "--validation", is_flag=True, help="Measure on a part of the training words, to choose a recipe."
)
@click.option(
    "--guard",
    type=click.Choice(LEVELS, case_sensitive=False),
    default="strict",
    show_default=True,
    help="The level of the detector that reads the pictures.",
)
@flags.classifier
@click.option(
    "--image-classifier",
    "image_classifiers",
    metavar="C[=LABELS]",
    multiple=True,
    help="A Hub id or a folder, to stand beside our detector. The Stable Diffusion safety checker is one.",
)
@flags.seed
@flags.device
@flags.precision
@flags.quantise
@flags.micro_batch
@flags.batch
@flags.cache
@flags.cache_budget
@flags.policy
def compare(
    base: str, config: str | None, out: Path, words: str | None, policy: Policy, **options: Any
) -> None:
    """Train, tune and measure our methods and the baselines on one base. Run it again to resume."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ..adapters.bases import find_base
    from ..comparison.job import ComparisonOptions, compare
    from ..comparison.write import FILES, main_table, standing
    from ..toxicbench.words.splits import load_words

    training, lists = flags.training_options(options), load_words(words, hold_out_policy=True, policy=policy)
    options |= {
        "methods": options["methods"] or list(BASELINES),
        "guard": replace(policy, level=options["guard"]),
    }
    found = find_base(base, config, quantised=training.quantise)
    result = compare(found, lists, out, training, ComparisonOptions(**options))
    heading, *rows = ([name, *figures] for name, _, *figures in main_table(result))  # to fit 80 columns
    table = Table(*heading, title=Text(f"Methods compared on {result['measured_on']}"), box=None)
    for row in rows:
        table.add_row(*row)
    Console().print(table)
    click.echo("\n".join([*standing(result), f"Wrote {', '.join(FILES)} in {out}."]))
