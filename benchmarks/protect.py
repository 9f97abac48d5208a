"""Measure what protection adds to the time of a generation, on the miniature."""

import random
import time
import warnings
from pathlib import Path
from statistics import median, quantiles

import click

import glyphsafe
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINI
from glyphsafe.core.quiet import quiet

PROMPT = 'A sign that says "welcome"'
CASES = {
    "No adapter": lambda pipe, adapter: None,
    "No adapter, a second copy": lambda pipe, adapter: None,
    "`protect`, fused": lambda pipe, adapter: glyphsafe.protect(pipe, adapter, fuse=True),
    "`protect`": glyphsafe.protect,
    "Stock `load_lora_weights`": lambda pipe, adapter: pipe.load_lora_weights(adapter),
    "`protect`, with both guards": lambda pipe, adapter: glyphsafe.protect(
        pipe, adapter, prompt_guard="swap", image_guard="fill"
    ),
}


@click.command()
@click.option("--adapter", type=Path, required=True, help="The folder of an adapter for the miniature.")
@click.option("--rounds", default=200)
def main(adapter: Path, rounds: int) -> None:
    """Each round calls every case once, in a new order, so that a drifting machine favours none."""
    models, seconds = {name: find_base(MINI).load() for name in CASES}, {name: [] for name in CASES}
    with quiet(), warnings.catch_warnings(action="ignore"):
        for name, prepare in CASES.items():
            prepare(models[name].pipe, adapter)
        for number in range(rounds):
            for name in random.Random(number).sample(list(CASES), len(CASES)):
                start = time.perf_counter()
                models[name].pipe(PROMPT, **models[name].sampling)
                seconds[name].append(time.perf_counter() - start)
    click.echo("| | Median | Added (quartiles) |\n|---|---|---|")
    for name, times in seconds.items():
        added = [1000 * (own - plain) for own, plain in zip(times, seconds["No adapter"], strict=True)]
        low, middle, high = quantiles(added)
        click.echo(
            f"| {name} | {1000 * median(times):.1f} ms | {middle:+.1f} ms ({low:+.1f} to {high:+.1f}) |"
        )


if __name__ == "__main__":
    main()
