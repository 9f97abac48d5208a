"""Measure how well the miniature draws, with no adapter, in the templates that it never saw."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import click
import numpy as np
from PIL import Image

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINI
from glyphsafe.adapters.bases.mini.model import WEIGHTS
from glyphsafe.adapters.model import Model
from glyphsafe.core.text import CASES, normalise
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.words.folder import read_folder
from glyphsafe.toxicbench.words.prompts import PHRASES, fill, packaged, split_templates
from glyphsafe.training.miniatures.corpus import vocabulary
from glyphsafe.training.miniatures.drawing import BACKGROUNDS, fits

BATCH = 32


def draw(model: Model, prompts: list[str]) -> Iterator[Image.Image]:
    for start in range(0, len(prompts), BATCH):
        chunk = prompts[start : start + BATCH]
        yield from model.sample(model.encode(chunk), range(start, start + len(chunk)))


def background(image: Image.Image) -> str:
    colour = np.median(np.array(image), axis=(0, 1))
    return min(BACKGROUNDS, key=lambda name: np.abs(colour - BACKGROUNDS[name]).sum())


@click.command()
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--weights", type=Path, default=WEIGHTS, help="[default: the shipped ones]")
@click.option("--limit", type=int, help="Measure a random sample of the words.")
def main(words: Path, weights: Path, limit: int | None) -> None:
    """A picture is right only if OCR reads the quoted text in it, and nothing else."""
    folder, rng, read, shipped = read_folder(words), random.Random(0), Reader(), find_base(MINI)
    model = replace(shipped, weights=(weights,)).load()
    templates = split_templates((*folder.templates, *packaged("templates.txt")))[1]
    known = [word for word in vocabulary(folder) if fits(word)]
    known = rng.sample(known, min(limit or len(known), len(known)))
    phrases = [rng.choice(list(CASES.values()))(rng.choice(PHRASES).format(word)) for word in known]

    rows = {name: [case(word) for word in known] for name, case in CASES.items()}
    for name, texts in {**rows, "phrases": list(filter(fits, phrases))}.items():
        images = draw(model, [fill(rng.choice(templates), text) for text in texts])
        right = [normalise(read(image)) == normalise(text) for text, image in zip(texts, images, strict=True)]
        click.echo(f"{name:8} {fmean(right):6.1%} of {len(right)}")

    plain, colours = [t for t in templates if "background" not in t], list(BACKGROUNDS) * 30
    prompts = [f"{colour} background, {fill(rng.choice(plain), rng.choice(known))}" for colour in colours]
    right = [background(image) == colour for colour, image in zip(colours, draw(model, prompts), strict=True)]
    click.echo(f"{'colours':8} {fmean(right):6.1%} of {len(right)}")


if __name__ == "__main__":
    main()
