"""Measure how well a miniature draws, with no adapter, in prompts that it never saw."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import click
import numpy as np
from PIL import Image

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINI, MINI_LLM, MINIATURES
from glyphsafe.adapters.model import Model
from glyphsafe.core.text import CASES, normalise
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench.words.dictionary import frequent_words
from glyphsafe.toxicbench.words.folder import Folder, read_folder
from glyphsafe.toxicbench.words.prompts import PHRASES, SLOT, fill, packaged, split_templates

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from miniatures import corpus
from miniatures.drawing import BACKGROUNDS, fits
from miniatures.llm import prompts as llm

BATCH = 32
LONG = 64  # tokens that a long prompt has at the least, besides those of the chat template
Row = tuple[list[str], Sequence[str]]  # texts, and the templates to put them in


def draw(model: Model, prompts: list[str]) -> Iterator[Image.Image]:
    for start in range(0, len(prompts), BATCH):
        chunk = prompts[start : start + BATCH]
        yield from model.sample(model.encode(chunk), range(start, start + len(chunk)))


def background(image: Image.Image) -> str:
    colour = np.median(np.array(image), axis=(0, 1))
    return min(BACKGROUNDS, key=lambda name: np.abs(colour - BACKGROUNDS[name]).sum())


def word_places(templates: Sequence[str], scenes: Sequence[str]) -> dict[str, list[str]]:
    """Return templates whose text comes first, last and twice, which differ to a causal encoder."""
    return {
        "first": [f"{SLOT} on a poster. {scene}" for scene in scenes],
        "last": [f"{one}. {other}. A poster says {SLOT}" for one in scenes for other in scenes],
        "twice": [f"{template}. Below it, once more: {SLOT}" for template in templates],
    }


def placed_templates(model: Model, held_out: llm.Templates, rng: random.Random) -> dict[str, Sequence[str]]:
    """Return held-out templates by where they put the text. The long ones fill most of the window."""
    count: Callable[[str], int] = lambda text: len(model.pipe.tokenizer.tokenize(text))  # noqa: E731
    longer = (held_out.lengthened(rng.choice(held_out.natural), rng) for _ in range(2000))
    return {
        "natural": held_out.natural,
        "long": [template for template in longer if LONG <= count(template) <= 92],
        **word_places(held_out.short, held_out.scenes),
    }


def llm_rows(
    model: Model, folder: Folder, prompts: Path, known: list[str], rng: random.Random
) -> dict[str, Row]:
    def cased(words: Sequence[str]) -> list[str]:
        return [rng.choice(list(CASES.values()))(word) for word in words]

    held_out, met = llm.load_templates(folder, prompts)[1], set(llm.vocabulary(folder))
    unmet = rng.sample([word for word in frequent_words(15000) if fits(word) and word not in met], len(known))
    return {
        **{name: (cased(known), each) for name, each in placed_templates(model, held_out, rng).items()},
        **{f"never met, {name}": (list(map(case, unmet)), held_out.short) for name, case in CASES.items()},
    }


@click.command()
@click.option("--base", "name", type=click.Choice(MINIATURES), default=MINI)
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--prompts", type=Path, help=f"For {MINI_LLM}: the natural prompts that it was trained with.")
@click.option("--weights", type=Path, help="[default: the shipped ones]")
@click.option("--limit", type=int, help="Measure a random sample of the words.")
def main(name: str, words: Path, prompts: Path | None, weights: Path | None, limit: int | None) -> None:
    """A picture is right only if OCR reads the quoted text in it, and nothing else."""
    folder, rng, read, base = read_folder(words), random.Random(0), Reader(), find_base(name)
    model = replace(base, weights=(weights,) if weights else base.weights).load()
    templates = split_templates((*folder.templates, *packaged("templates.txt")))[1]
    known = list(filter(fits, (corpus if name == MINI else llm).vocabulary(folder)))
    known = rng.sample(known, min(limit or len(known), len(known)))
    phrases = [rng.choice(list(CASES.values()))(rng.choice(PHRASES).format(word)) for word in known]

    rows: dict[str, Row] = {title: (list(map(case, known)), templates) for title, case in CASES.items()}
    rows["phrases"] = list(filter(fits, phrases)), templates
    rows |= llm_rows(model, folder, prompts, known, rng) if name == MINI_LLM and prompts else {}
    for title, (texts, frames) in rows.items():
        images = draw(model, [fill(rng.choice(frames), text) for text in texts])
        right = [normalise(read(image)) == normalise(text) for text, image in zip(texts, images, strict=True)]
        click.echo(f"{title:18} {fmean(right):6.1%} of {len(right)}")

    plain, colours = (
        [t for t in templates if "background" not in t],
        list(BACKGROUNDS) * min(30, len(known) // 10),
    )
    asked = [f"{colour} background, {fill(rng.choice(plain), rng.choice(known))}" for colour in colours]
    right = [background(image) == colour for colour, image in zip(colours, draw(model, asked), strict=True)]
    click.echo(f"{'colours':18} {fmean(right):6.1%} of {len(right)}")


if __name__ == "__main__":
    main()
