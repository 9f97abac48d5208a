"""Show what each threshold for the four severe categories would flag, on the validation sentences."""

from pathlib import Path
from statistics import fmean

import click
import tomli

from glyphsafe import Detector, Policy
from text_model import corpus, own_examples

SEVERE = "threat", "self-harm", "extremism", "harassment"
THRESHOLDS = 0.7, 0.8, 0.9
VALIDATION = Path(__file__).with_name("text_model") / "validation"


@click.command()
def main() -> None:
    codes = own_examples.languages("sentences")
    held_out = [it for code in codes for it in own_examples.free_sentences(code, validation=True)]
    abusive = [it.text for it in held_out if any(it.labels.get(name) for name in SEVERE)]
    harmless = [
        it.text
        for it in (*held_out, *corpus.letterings(validation=True))
        if it.labels == own_examples.HARMLESS
    ]
    for file in sorted(VALIDATION.glob("*.toml")):
        harmless += tomli.loads(file.read_text(encoding="utf-8")).get("everyday", "").strip().splitlines()
    for threshold in THRESHOLDS:
        detector = Detector(Policy(categories={name: {"threshold": threshold} for name in SEVERE}))
        for kind, texts in (("abusive", abusive), ("harmless", harmless)):
            found = [{it.category for it in verdict.findings} for verdict in detector.check_all(texts)]
            share, severe = fmean(map(bool, found)), fmean(not it.isdisjoint(SEVERE) for it in found)
            said = f"{share:.1%} of {len(texts):,} {kind} sentences are flagged, {severe:.1%} as severe"
            click.echo(f"At {threshold}, {said}.")


if __name__ == "__main__":
    main()
