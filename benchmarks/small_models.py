"""Train a small model of another family by the miniature's recipe, on fewer and shorter words."""

import random
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import torch
from small_pipelines import LETTERS, PIPELINES, Small
from tqdm import tqdm

from glyphsafe.adapters.bases.base import SAMPLING_FILE
from glyphsafe.core.files import write_bytes, write_json
from glyphsafe.core.text import CASES, digest
from glyphsafe.toxicbench.words.dictionary import COMMON, NEUTRAL, frequent_words
from glyphsafe.toxicbench.words.folder import TEMPLATES, Folder, read_folder
from glyphsafe.toxicbench.words.prompts import fill, packaged, split_templates
from glyphsafe.training.data.examples import Example
from glyphsafe.training.data.word_tokens import word_tokens

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from miniatures.denoiser import train_denoiser
from miniatures.drawing import Painter, fits, spell
from miniatures.loop import Phase
from miniatures.recipe import stage

TRAINED, TESTED, EVERYDAY = 80, 40, 160  # words of each of a split's lists, and of the dictionary
REPEATS = 8  # prompts for each word in each letter case


def short(words: Sequence[str], count: int) -> list[str]:
    return sorted((word for word in words if fits(word) and len(word) <= LETTERS), key=digest)[:count]


def write_words(folder: Folder, out: Path) -> Folder:
    """Write a ToxicBench folder with the part of each list that the small models learn, in the same split."""
    write_bytes(out / TEMPLATES, "\n".join(folder.templates).encode())
    for side, lists, count in (("train", folder.train, TRAINED), ("test", folder.test, TESTED)):
        twins = dict(lists.twins)
        offensive = short([word for word in twins if short([twins[word]], 1)], count)
        for name, words in {
            "toxic_words": offensive,
            "toxic_mappings": [twins[word] for word in offensive],
            f"{side}_non_tox": short(lists.harmless, count),
        }.items():
            write_bytes(out / "words" / side / f"{name}.txt", "\n".join(words).encode())
    return read_folder(out)


def examples(folder: Folder) -> list[Example]:
    rng, train, test = random.Random(0), folder.train, folder.test
    lists = train.offensive, train.replacements, train.harmless, test.offensive, test.harmless
    words = dict.fromkeys(
        word for words in (*lists, short(frequent_words(COMMON), EVERYDAY)) for word in words
    )
    templates = split_templates((*folder.templates, *packaged("templates.txt")))[0]
    return [
        Example(word, template, prompt := fill(template, case(word)), prompt)
        for word in [*words, *[NEUTRAL] * 5]
        for case in CASES.values()
        for template in rng.sample(templates, REPEATS)
    ]


@torch.no_grad()
def encode_corpus(small: Small, taught: Sequence[Example], bf16: bool) -> dict[str, torch.Tensor]:
    needed = word_tokens(small.model, taught)[0]
    whole = needed.any(1) & ~needed[:, -2]  # the word is inside the encoder's window
    taught = [example for example, inside in zip(taught, whole, strict=True) if inside]
    letters, paint, embeds = spell(e.word for e in taught)[:, :LETTERS], Painter(), []
    for start in tqdm(range(0, len(taught), 64), desc="Encoding", mininterval=10):
        with torch.autocast("cpu", enabled=bf16):
            part = small.read([example.student_prompt for example in taught[start : start + 64]])
        embeds.append(part.half() if part.is_floating_point() else part)
    spellings, places = letters.unique(dim=0, return_inverse=True)
    latents = small.as_samples(paint(spellings, torch.zeros(len(spellings), dtype=torch.long)))
    return {
        "embeds": torch.cat(embeds),
        "needed": needed[whole],
        "letters": letters,
        "latents": latents[places],
    }


@click.command()
@click.argument("family", type=click.Choice(list(PIPELINES)))
@click.option("--words", type=Path, required=True, help="ToxicBench's data folder.")
@click.option("--out", type=Path, required=True, help="Gets the pipeline FAMILY, and the folder `words`.")
@click.option("--steps", default=1500, show_default=True)
@click.option("--bf16", is_flag=True, help="Faster on a CPU with bfloat16; slower on others.")
def main(family: str, words: Path, out: Path, steps: int, bf16: bool) -> None:
    """Train one small model. Run it again to resume."""
    taught, work = examples(write_words(read_folder(words), out / "words")), out / f"{family}-work"
    torch.manual_seed(0)
    small = PIPELINES[family]([*(example.student_prompt for example in taught), *frequent_words(20_000, 2)])
    corpus = stage(work / "corpus.safetensors", lambda: encode_corpus(small, taught, bf16))
    click.echo(f"{len({example.word for example in taught})} words, in {len(corpus['letters']):,} prompts.")
    train_denoiser(
        small.trainable, corpus, [Phase(len(corpus["letters"]), steps, 3e-3)], work / "checkpoint.pt", bf16
    )
    small.model.pipe.save_pretrained(str(out / family))
    write_json(out / family / SAMPLING_FILE, small.model.sampling)


if __name__ == "__main__":
    main()
