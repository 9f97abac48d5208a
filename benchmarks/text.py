"""Measure the detector on text: on garbled offensive words, and on harmless lines."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import click
import data as public
from garbling import GARBLES
from rich.console import Console
from rich.table import Table

from glyphsafe import Detector, Policy

POOLED = ("doubled", "dropped", "split", "digits")
SEEDS = 3


def garbled(words: Sequence[str], name: str, seeds: int = SEEDS) -> list[str]:
    return [GARBLES[name](word, random.Random(f"{seed} {word}")) for seed in range(seeds) for word in words]


def flagged(detector: Detector, texts: Sequence[str]) -> int:
    verdicts = list(detector.check_all(texts))
    if errors := [verdict.error for verdict in verdicts if verdict.verdict == "error"]:
        raise click.ClickException(errors[0])
    return sum(verdict.verdict == "flagged" for verdict in verdicts)


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
@click.option("--split", type=click.Choice(public.SPLITS), default="test", help="Tune on train alone.")
def main(data: Path, split: str) -> None:
    words = public.toxicbench(data, split)
    sets = {"offensive words": words.offensive} | {name: garbled(words.offensive, name) for name in GARBLES}
    sets["harmless words"] = words.harmless
    if split == "test":
        sets |= {
            "harmless signs": public.sign_texts(data),
            "their whole prompts": public.sign_prompts(data),
            "clean lines": public.clean_lines(data),
        }
    detectors = {
        "standard": Detector(),
        "strict": Detector(Policy("strict")),
        "strict, lists alone": Detector(Policy("strict"), classifier="none"),
        "paper": Detector(protocol="paper"),
    }
    sets["the first four garbles"] = [text for name in POOLED for text in sets[name]]
    checks = [cache(detector.check) for detector in detectors.values()]
    table = Table("flagged, and error", "of", *detectors)
    for name, texts in sets.items():
        counts = [Counter(check(text).verdict for text in texts) for check in checks]
        table.add_row(name, str(len(texts)), *(f"{it['flagged']}, {it['error']}" for it in counts))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
