"""Time solve on the miniature: beside the paper's method, for one more word, and for ten times as many."""

import shutil
import time
from functools import partial
from pathlib import Path
from statistics import median

import click
from commands import cost_of

from glyphsafe import Policy
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINI
from glyphsafe.core.files import write_bytes
from glyphsafe.toxicbench.words.dictionary import frequent_words
from glyphsafe.toxicbench.words.splits import load_words
from glyphsafe.training.config.options import TrainingOptions
from glyphsafe.training.engine.job import Job
from glyphsafe.training.engine.run import Run
from glyphsafe.training.methods import solve


def one_more_word(words: Path, out: Path, precision: str) -> float:
    """Return the seconds from a user's new word to the adapter's layers, with the encoder loaded."""
    options = TrainingOptions(method=solve.METHOD, changes=[{"run": {"precision": precision}}])
    recipe = options.recipe(base := find_base(MINI))
    run, times = Run.start(base, recipe.run, options.run), []
    run.encoders.encode(["To load it."])
    for word in ("acme", "zorblat", "contoso"):
        start = time.perf_counter()
        job = Job(run, load_words(words, policy=Policy(block=[word])), options, out)
        solve.train(job, job.settings)
        times.append(time.perf_counter() - start)
    return median(times)


def with_words(words: Path, count: int, out: Path) -> tuple[Path, Path]:
    """Write a folder whose training list is `count` rare words, and a recipe with three prompts for each."""
    folder, recipe = shutil.copytree(words, out / f"words-{count}", dirs_exist_ok=True), out / f"{count}.toml"
    write_bytes(folder / "words/train/toxic_words.txt", "\n".join(frequent_words(30_000)[-count:]).encode())
    write_bytes(recipe, f"[solve]\noffensive_prompts = {3 * count}\nkeep_prompts = 640\n".encode())
    return folder, recipe


@click.command()
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--out", type=Path, required=True)
@click.option("--precision", default="fp32", show_default=True)
def main(words: Path, out: Path, precision: str) -> None:
    train = partial(
        cost_of, "train", "--base", MINI, "--out", out / "adapter", "--no-tune", "--precision", precision
    )
    warm = {}
    for method, filling in (("solve", ()), ("paper", ("--steps", 32))):  # the steps that use every pair
        train("--words", words, "--method", method, *filling)
        warm[method] = train("--words", words, "--method", method).seconds
        click.echo(f"{method}, with warm caches: {warm[method]:.1f} s")
    click.echo(f"solve is {warm['paper'] / warm['solve']:.1f} times as fast")
    click.echo(f"One more word: {one_more_word(words, out, precision):.2f} s")
    for count in (200, 2000):
        (folder, recipe), cache = with_words(words, count, out), out / "empty-cache"
        cost = train("--words", folder, "--method", "solve", "--recipe", recipe, "--cache", cache)
        shutil.rmtree(cache)
        click.echo(
            f"{count:,} words, with no cache: {cost.seconds:.1f} s, {cost.gigabytes:.2f} GB at the peak"
        )


if __name__ == "__main__":
    main()
