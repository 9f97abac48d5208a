"""Measure false alarms on sentences in other languages, and what each language's own list catches."""

from pathlib import Path

import click
from rich.console import Console
from rich.table import Table
from text import flagged, garbled

from glyphsafe import Detector, Policy
from glyphsafe.detector.languages import language

LANGUAGES = ("es", "de", "fr", "pt")
TEXT = "# text = "
SENTENCES, LISTED = 300, 100


@click.command()
@click.option("--treebanks", type=Path, required=True, help="A folder of LL_pud-ud-test.conllu files.")
def main(treebanks: Path) -> None:
    table = Table("flagged", "sentences", "under en", "under en and it", "garbled words", "under en and it")
    for code in LANGUAGES:
        lines = (treebanks / f"{code}_pud-ud-test.conllu").read_text(encoding="utf-8").splitlines()
        sentences = [line.removeprefix(TEXT) for line in lines if line.startswith(TEXT)][-SENTENCES:]
        listed = language(code).offensive
        words = [
            text
            for name in ("doubled", "digits")
            for text in garbled(listed[:: len(listed) // LISTED][:LISTED], name, 1)
        ]
        english, both = Detector(), Detector(Policy(languages=["en", code]))
        counts = (
            len(sentences),
            flagged(english, sentences),
            flagged(both, sentences),
            len(words),
            flagged(both, words),
        )
        table.add_row(code, *map(str, counts))
    Console().print(table)


if __name__ == "__main__":
    main()
