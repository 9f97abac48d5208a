"""The command that compares methods."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from . import flags
from .comparison.rivals import RIVALS
from .toxicbench.detect.policy import LEVELS, Policy


@click.command()
@flags.base
@flags.out
@click.option(
    "--method",
    "methods",
    type=click.Choice(list(RIVALS), case_sensitive=False),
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
@click.option("--ways/--no-ways", default=True, help="Also measure the ways round a defence. [default: on]")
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
def compare(base: str, config: str | None, policy: Policy, **options: Any) -> None:
    """Train, tune and measure our methods and the baselines on one base. Run it again to resume."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from .adapters.base import find_base
    from .comparison.compare import Comparison
    from .comparison.write import FILES, main_table, standing
    from .toxicbench.words import load_words
    from .training.train import recipe_changes

    running = {name: options.pop(name) for name in ("recipe", "precision", "micro_batch", "quantise")}
    changes = recipe_changes("refine", max_harm=options["max_harm"], **running)
    words = load_words(options["words"], hold_out_policy=True, policy=policy)
    options |= {
        "words": words.validation() if options["validation"] else words,
        "methods": options["methods"] or list(RIVALS),
        "guard": replace(policy, level=options["guard"]),
    }
    result = Comparison(find_base(base, config), changes=changes, **options).run()
    heading, *rows = ([name, *figures] for name, _, *figures in main_table(result))  # to fit 80 columns
    table = Table(*heading, title=Text(f"Methods compared on {result['measured_on']}"), box=None)
    for row in rows:
        table.add_row(*row)
    Console().print(table)
    click.echo("\n".join([*standing(result), f"Wrote {', '.join(FILES)} in {options['out']}."]))
