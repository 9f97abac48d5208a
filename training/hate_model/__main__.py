"""Make the hate model's weights. docs/development.md says where the data comes from."""

import csv
import math
import random
from collections.abc import Sequence
from pathlib import Path

import click
import torch
from safetensors.torch import save

from ...core.devices import choose_device
from ...core.files import write_bytes
from ...detector.policy import Policy
from ...detector.text import hate, toxicity
from ...detector.text.match import matcher
from . import corpus
from .fit import fit

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
TAUGHT = 11  # words. The toxicity classifier is slow, so it labels only examples up to this length.


def toxicities(texts: Sequence[str], device: str) -> dict[str, float]:
    classifier = toxicity.Toxicity(toxicity.DEFAULT, device)
    scores = classifier(text for text in texts if len(text.split()) <= TAUGHT)
    return {text: score.toxicity for text, score in scores.items()}


@click.command()
@click.argument("labelled", nargs=-1, required=True, type=FILE)
@click.option("--prompts", type=FILE, required=True, help="People's image prompts, one to a line.")
@click.option("--hatecheck", type=FILE, required=True, help="No near copy of these cases is trained on.")
@click.option("--out", type=Path, required=True, help="The file to write.")
@click.option("--epochs", default=2.0, show_default=True)
@click.option("--device")
def main(
    labelled: Sequence[Path], prompts: Path, hatecheck: Path, out: Path, epochs: float, device: str | None
) -> None:
    """Train on the LABELLED files of hate, and on glyphsafe's own patterns."""
    rng, match, device = random.Random(0), matcher(Policy()), choose_device(device)[0]
    with hatecheck.open(encoding="utf-8", newline="") as file:
        cases = [row["test_case"] for row in csv.DictReader(file)]
    public = dict.fromkeys(corpus.labelled(sorted(labelled)))
    examples = corpus.apart_from([*public, *corpus.patterned(rng), *corpus.everyday(prompts, rng)], cases)
    # The model learns from text as the detector will give it: repaired, and without punctuation.
    texts = [" ".join(word.text.lower() for word in match(example.text).words) for example in examples]
    taught = toxicities(texts, device)
    targets = [
        (example.hate, math.nan if example.threat is None else example.threat, taught.get(text, math.nan))
        for example, text in zip(examples, texts, strict=True)
    ]
    tokenizer, encoder = hate.load_encoder()
    write_bytes(out, save(fit(tokenizer, encoder.to(device), texts, torch.tensor(targets), epochs)))


if __name__ == "__main__":
    main()
