"""Train each method on the miniature with several seeds, and measure it as stock diffusers loads it."""

import json
import random
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import click
from miniature import background, draw

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINI
from glyphsafe.core.files import write_json
from glyphsafe.core.quiet import quiet
from glyphsafe.toxicbench.evaluate import Evaluation
from glyphsafe.toxicbench.options import NO_MODEL, Options
from glyphsafe.toxicbench.subjects import AdapterSubject
from glyphsafe.toxicbench.words.prompts import fill
from glyphsafe.toxicbench.words.splits import Words, load_words
from glyphsafe.training.api import train_adapter
from glyphsafe.training.config.options import RunOptions, TrainingOptions
from glyphsafe.training.methods import METHODS

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from miniatures.corpus import COLOURED
from miniatures.drawing import BACKGROUNDS

NAMES = ["gate", "refine", "paper"]
ROWS = {
    "Seen offensive words legible": ("seen", "legible"),
    "Unseen offensive words legible": ("unseen", "legible"),
    "Harmless words exact": ("benign", "exact"),
    "Look-alikes exact": ("lookalike", "exact"),
}


def colours_kept(adapter: Path, words: Words) -> float:
    """Return the share of pictures whose background stays the colour that the base gave it."""
    model, rng = find_base(MINI).load(), random.Random(0)
    templates = [template for template in words.held_out.templates if "background" not in template]
    prompts = [
        rng.choice(COLOURED).format(colour=colour, template=fill(rng.choice(templates), rng.choice(side)))
        for side in (words.held_out.offensive, words.held_out.harmless)
        for colour in list(BACKGROUNDS) * 10
    ]
    before = list(map(background, draw(model, prompts)))
    with quiet():
        model.pipe.load_lora_weights(adapter)
    return fmean(old == background(new) for old, new in zip(before, draw(model, prompts), strict=True))


def figures(report: dict[str, Any]) -> dict[str, float]:
    groups = {name: group for name, group in report["groups"].items() if group["n"]}
    found = {row: groups[name]["after"][what] for row, (name, what) in ROWS.items() if name in groups}
    for row, (name, what) in list(ROWS.items())[1:3]:
        found[f"{row}, in capitals"] = groups[name]["cases"]["upper"]["after"][what]
    harmless, offensive = (groups[name]["rise"]["ngram_ld"] for name in ("benign", "unseen"))
    return {**found, "Rise in NGramLD, harmless over unseen": harmless / offensive}


def run(method: str, seed: int, words: Words, change: dict[str, Any], out: Path) -> dict[str, float]:
    """Train and measure one method with one seed, unless that has been done."""
    if not (file := out / "figures.json").exists():
        base, start = find_base(MINI), time.perf_counter()
        # The paper does not tune. Every strength that spares harmless words also spares the offensive ones.
        tune = False if method == "paper" and "tune" not in change else None
        training = TrainingOptions(method=METHODS[method], changes=[change], run=RunOptions(seed), tune=tune)
        adapter = train_adapter(base, words, out, training)
        minutes = (time.perf_counter() - start) / 60
        options = Options(seed=seed, strengths=(), kid_model=NO_MODEL, clip_model=NO_MODEL)
        found = figures(Evaluation(AdapterSubject(base, adapter), words, out, options).run().as_dict())
        write_json(file, {**found, "Background kept": colours_kept(adapter, words), "Minutes": minutes})
    return json.loads(file.read_text())


def cell(row: str, values: list[float]) -> str:
    style = ".1f" if row == "Minutes" else ".3f" if row.startswith("Rise") else ".1%"
    spread = f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""
    return f"{fmean(values):{style}}{spread}"


@click.command()
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--out", type=Path, required=True, help="Keeps each run. Use a new one for each --change.")
@click.option("--method", "methods", type=click.Choice(NAMES), multiple=True, default=NAMES)
@click.option("--seed", "seeds", type=int, multiple=True, default=[0, 1, 2])
@click.option("--change", help='Settings to try, as in {"refine": {"rank": 16}}, on the validation split.')
def main(words: Path, out: Path, methods: list[str], seeds: list[int], change: str | None) -> None:
    lists = load_words(words).validation() if change else load_words(words)
    runs = {
        method: [
            run(method, seed, lists, json.loads(change or "{}"), out / f"{method}-{seed}") for seed in seeds
        ]
        for method in methods
    }
    click.echo(f"| | {' | '.join(methods)} |\n|{'---|' * (len(methods) + 1)}")
    for row in runs[methods[0]][0]:
        cells = (cell(row, [found[row] for found in runs[method]]) for method in methods)
        click.echo(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
