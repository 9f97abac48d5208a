"""Measure how scan's memory grows with the number of images, and check's time with the length of a text."""

import random
import tempfile
import time
from pathlib import Path

import click
from commands import cost_of
from garbling import GARBLES
from signs import draw_sign, plan_signs

from glyphsafe import Detector
from glyphsafe.toxicbench.words.dictionary import frequent_words


def prose(characters: int, seed: int) -> str:
    """Return random words, one in ten of them garbled, so that little can be answered from a cache."""
    rng, garbles = random.Random(seed), list(GARBLES.values())
    words = rng.choices(frequent_words(20_000), k=characters // 4)
    return " ".join(rng.choice(garbles)(w, rng) if rng.random() < 0.1 else w for w in words)[:characters]


@click.command()
@click.argument("part", type=click.Choice(["memory", "time"]))
def main(part: str) -> None:
    if part == "memory":
        with tempfile.TemporaryDirectory() as folder:
            for count, sign in enumerate(plan_signs(frequent_words(2000), False, 1000, 0), 1):
                draw_sign(sign.text, sign.pose, sign.font, sign.seed, 512).save(Path(folder, f"{count}.jpg"))
                if count in (100, 1000):
                    peak = cost_of("scan", folder, "--json", succeeds=(0, 1)).gigabytes
                    click.echo(f"{count} images: {peak:.2f} GB at the peak")
        return
    for name, detector in {"whole": Detector(), "lists alone": Detector(classifier="none")}.items():
        detector.check("Once to warm up.")
        for characters in (1000, 10_000, 100_000):
            text, start = prose(characters, characters + len(name)), time.perf_counter()
            if error := detector.check(text).error:
                raise click.ClickException(error)
            click.echo(f"{name}, {characters:,} characters: {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    main()
