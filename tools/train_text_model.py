"""Make the text model's weights. CONTRIBUTING.md says where the data comes from."""

import random
from collections.abc import Sequence
from pathlib import Path

import click
from safetensors.torch import load_file, save

from glyphsafe.core.devices import choose_device
from glyphsafe.core.files import write_bytes
from glyphsafe.detector.text.text_model import load_encoder
from text_model import corpus, own_examples
from text_model.fit import Stage, fit
from text_model.own_examples import Example

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# These have so many times the usual number of pattern examples. The encoder knows Arabic and Hindi least.
TIMES = {"en": 3, "ar": 3, "hi": 2, "hi-latin": 2}


def examples(public: Sequence[Example], prompts: Path, patterns: int, rng: random.Random) -> list[Example]:
    """Return one stage's examples, with about `patterns` from the patterns of each language."""
    found = [*public, *2 * [*own_examples.senses(), *corpus.letterings()]]
    for code in own_examples.languages("patterns"):
        found += own_examples.from_patterns(code, patterns * TIMES.get(code, 1), rng)
    for code in own_examples.languages("sentences"):
        found += 2 * list(own_examples.free_sentences(code))
    found += (*corpus.scenes(prompts, patterns // 2, rng), *corpus.random_words(patterns // 2, rng))
    return [*corpus.as_passed(found, rng), *corpus.single_words(3 * patterns, rng)]


@click.command()
@click.argument("labelled", nargs=-1, required=True, type=FILE)
@click.option("--prompts", type=FILE, required=True, help="People's image prompts, one to a line.")
@click.option(
    "--without",
    multiple=True,
    type=FILE,
    required=True,
    help="Test cases, of which no near copy is trained on.",
)
@click.option(
    "--checkpoint", type=Path, required=True, help="Keeps the first stage's weights for a later run."
)
@click.option("--out", type=Path, required=True, help="The file to write.")
@click.option("--device")
def main(
    labelled: Sequence[Path],
    prompts: Path,
    without: Sequence[Path],
    checkpoint: Path,
    out: Path,
    device: str | None,
) -> None:
    """Train on the LABELLED files of hate, and on glyphsafe's own examples."""
    device, cases = choose_device(device)[0], corpus.read_test_cases(without)
    public = list(corpus.labelled(sorted(labelled)))

    def train(file: Path, public: Sequence[Example], patterns: int, rate: float, start: Path | None) -> None:
        kept = corpus.without_test_cases(examples(public, prompts, patterns, random.Random(patterns)), cases)
        tokenizer, encoder = load_encoder()
        write_bytes(
            file,
            save(fit(tokenizer, encoder.to(device), Stage(kept, rate), load_file(start) if start else None)),
        )

    if not checkpoint.exists():
        train(checkpoint, public, 6000, 1e-3, None)
    # The public labels draw the line elsewhere than a sign's reader would, so the second stage has fewer.
    train(out, random.Random(0).sample(public, len(public) // 5), 4500, 8e-4, checkpoint)


if __name__ == "__main__":
    main()
