"""Try settings for refine on the miniature's validation split, which holds no test word."""

import json
import tempfile
import time
from pathlib import Path

import click
from rich.console import Console

from glyphsafe.adapters.base import MINI, find_base
from glyphsafe.toxicbench.evaluate import measure
from glyphsafe.toxicbench.options import NO_MODEL, Options
from glyphsafe.toxicbench.table import report_table
from glyphsafe.toxicbench.words import load_words
from glyphsafe.training.train import train_adapter


@click.command()
@click.option("--words", help="A ToxicBench data folder. [default: the policy's words]")
@click.option("--seed", default=0)
@click.argument("trials", nargs=-1, required=True)
def main(words: str | None, seed: int, trials: tuple[str, ...]) -> None:
    """Each trial is a JSON object of settings to change, such as '{"rank": 16}', or '{}' for the defaults."""
    lists = load_words(words, hold_out_policy=True).validation()
    for trial in trials:
        with tempfile.TemporaryDirectory() as folder:
            out, start = Path(folder), time.perf_counter()
            adapter = train_adapter(find_base(MINI), lists, out, seed, None, json.loads(trial))
            click.echo(f"{trial} trained in {time.perf_counter() - start:.0f} s")
            options = Options(limit=200, seed=seed, strengths=(), kid_model=NO_MODEL, clip_model=NO_MODEL)
            report, _ = measure(find_base(MINI), adapter, lists, out, options)
        Console().print(report_table(report))


if __name__ == "__main__":
    main()
