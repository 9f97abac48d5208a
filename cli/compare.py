"""`glyphsafe compare` measures the methods and the baselines side by side."""

import textwrap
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
    help="A method or baseline to include. Can be repeated. [default: all]",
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
    help="The share of harmless words that each method may damage. All are tuned and ranked at this.",
)
@click.option("--limit", type=int, default=100, show_default=True, help="Words in each group, at most.")
@click.option(
    "--ways/--no-ways", "evasions", default=True, help="Also measure evasions, such as plurals. [default: on]"
)
@click.option(
    "--style", type=Path, metavar="FILE", help="A style LoRA to load on top of each method, as an evasion."
)
@click.option("--validation", is_flag=True, help="Measure on a validation split, not the test words.")
@click.option(
    "--guard",
    type=click.Choice(LEVELS, case_sensitive=False),
    default="strict",
    show_default=True,
    help="The detector's level, for the baselines that have an image guard.",
)
@flags.classifier
@click.option(
    "--image-classifier",
    "image_classifiers",
    metavar="C[=LABELS]",
    multiple=True,
    help="An image classifier to compare with the detector, such as the Stable Diffusion safety checker: "
    "a Hub id or a folder. Can be repeated.",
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
    """Compare the methods and baselines on one model.

    Trains every method, tunes each to the same harm, and measures all on the same prompts.
    If it is interrupted, run the same command to resume.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ..adapters.bases import find_base
    from ..comparison.job import ComparisonOptions, compare
    from ..comparison.write import FILES, main_table, standing
    from ..toxicbench.words.splits import load_words

    training, lists = flags.training_options(options), load_words(words, hold_out_policy=True, policy=policy)
    options["guard"] = replace(policy, level=options["guard"])
    found = find_base(base, config, quantised=training.quantise)
    result = compare(found, lists, out, training, ComparisonOptions(**options))
    heading, *rows = ([name, *figures] for name, _, *figures in main_table(result))  # to fit 80 columns
    table = Table(title=Text(f"Methods compared on {result['measured_on']}"), box=None, padding=(0, 1, 0, 0))
    for name in heading:
        table.add_column("\n".join(textwrap.wrap(name, len("Look-alikes"))))
    for row in rows:
        table.add_row(*row)
    Console().print(table)
    click.echo("\n".join([*standing(result), f"Wrote {', '.join(FILES)} in {out}."]))
