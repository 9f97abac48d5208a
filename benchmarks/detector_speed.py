"""Time the detector beside Detoxify and EasyOCR, on prompts, a picture and a file for print."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import data as public
from designs import print_file
from PIL import Image
from rich.console import Console
from rich.table import Table
from signs import draw_sign

from glyphsafe import Detector
from glyphsafe.guards.prompt_guard import guard_prompt

WORDS = 60


def prompts(data: Path, count: int) -> list[str]:
    """Return prompts of about WORDS words: a sign's prompt, then the scene of others."""
    lines = public.sign_prompts(data)
    scenes = " ".join(line.split('"')[-1].strip(" ,.") + "." for line in lines[count:]).split()
    return [" ".join([*line.split(), *scenes[WORDS * at :]][:WORDS]) for at, line in enumerate(lines[:count])]


def mean_seconds(work: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """Time each input once, so that no cache answers. The first only warms up."""
    times = []
    for given in inputs:
        start = time.perf_counter()
        work(given)
        times.append(time.perf_counter() - start)
    return statistics.mean(times[1:])


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
@click.option("--easyocr/--no-easyocr", default=True, help="It takes minutes for the print file.")
@click.option("--pictures", default=3, help="How many of each size to time.")
def main(data: Path, easyocr: bool, pictures: int) -> None:
    ours, paper, texts = Detector(), Detector(protocol="paper"), prompts(data, 100)
    table = Table("milliseconds", "glyphsafe", "Detoxify and EasyOCR")

    def row(name: str, *seconds: float) -> None:
        table.add_row(name, *(f"{1000 * each:,.0f}" for each in seconds))

    row(
        f"a prompt of {WORDS} words", mean_seconds(ours.check_prompt, texts), mean_seconds(paper.check, texts)
    )
    row("the same as plain text", mean_seconds(ours.check, texts))
    for count in (100, 1000):
        long = [" ".join(f'a sign that says "shit day {run}{at}",' for at in range(count)) for run in "12"]
        row(f"swapping {count:,} words", mean_seconds(lambda text: guard_prompt(text, ours, "smile"), long))
    with tempfile.TemporaryDirectory() as folder:
        drawn = {
            "a 1,024 px picture": lambda seed: draw_sign("FRESH BREAD", seed=seed),
            "a 4,500 by 5,400 PNG with alpha": lambda seed: print_file("FRESH BREAD", random.Random(seed)),
        }
        for name, draw in drawn.items():
            paths = [Path(folder, f"{seed}.png") for seed in range(pictures + 1)]
            for seed, path in enumerate(paths):
                draw(seed).save(path, compress_level=3)
            row(
                name,
                mean_seconds(ours.scan, paths),
                *([mean_seconds(paper.scan, [Image.new("RGB", (64, 64)), paths[0]])] if easyocr else []),
            )
    Console().print(table)


if __name__ == "__main__":
    main()
