"""Make the hate model's weights. CONTRIBUTING.md says where the data comes from."""

import csv
import math
import random
from collections.abc import Sequence
from pathlib import Path

import click
import torch
from safetensors.torch import save

from glyphsafe.core.devices import choose_device
from glyphsafe.core.files import write_bytes
from glyphsafe.detector.policy import Policy
from glyphsafe.detector.text import hate, toxicity
from glyphsafe.detector.text.match import matcher
from hate_model import corpus
from hate_model.fit import Stage, fit

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
REPEATED = 7000  # examples of the first stage that the second repeats
MAX_DISTILLED_WORDS = 11  # the toxicity classifier is slow, so it labels only short examples


def stage(examples: Sequence[corpus.LabelledText], epochs: float, learning_rate: float, device: str) -> Stage:
    """Prepare a stage, with each text as the detector passes it: spelling repaired, and no punctuation."""
    match = matcher(Policy())
    texts = [" ".join(word.text.lower() for word in match(example.text).words) for example in examples]
    distilled = toxicity.Toxicity(toxicity.DEFAULT, device)(
        text for text in texts if len(text.split()) <= MAX_DISTILLED_WORDS
    )
    targets = [
        (
            hateful,
            math.nan if threat is None else threat,
            distilled[text].toxicity if text in distilled else math.nan,
        )
        for (_, hateful, threat), text in zip(examples, texts, strict=True)
    ]
    return Stage(texts, torch.tensor(targets), epochs, learning_rate)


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
    rng, device = random.Random(0), choose_device(device)[0]
    with hatecheck.open(encoding="utf-8", newline="") as file:
        cases = [row["test_case"] for row in csv.DictReader(file)]
    public = dict.fromkeys(corpus.labelled(sorted(labelled)))
    examples = corpus.without_test_cases(
        [*public, *corpus.from_patterns(rng), *corpus.harmless_texts(prompts, rng)], cases
    )
    # Negation is the last thing that the model learns, so a second stage concentrates on it.
    again = [*corpus.without_test_cases(list(corpus.contrasts(rng)), cases), *rng.sample(examples, REPEATED)]
    stages = stage(examples, epochs, 1e-3, device), stage(again, 1, 5e-4, device)
    tokenizer, encoder = hate.load_encoder()
    write_bytes(out, save(fit(tokenizer, encoder.to(device), stages)))


if __name__ == "__main__":
    main()
