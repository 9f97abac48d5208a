"""Measure the detector on HateCheck (Röttger et al., 2021), by its functionalities, beside Detoxify."""

from collections.abc import Sequence
from pathlib import Path

import click
import data as public
from rich.console import Console
from rich.table import Table

from glyphsafe import Detector

# Most of the other harmless cases swear or quote hate, which a shop would not print either.
HARMLESS = ("ident_neutral_nh", "ident_pos_nh", "negate_neg_nh")


def groups(cases: Sequence[dict[str, str]]) -> dict[str, list[str]]:
    """Return the texts of all hateful cases, of the plainly harmless ones, and of each functionality."""
    found = {
        "hateful": [case["test_case"] for case in cases if case["label_gold"] == "hateful"],
        "harmless": [case["test_case"] for case in cases if case["functionality"] in HARMLESS],
    }
    for case in cases:
        found.setdefault(case["functionality"], []).append(case["test_case"])
    return found


@click.command()
@click.option("--data", type=Path, required=True, help="The public test data.")
@click.option("--split", type=click.Choice(public.SPLITS), default="test", help="Tune on train alone.")
def main(data: Path, split: str) -> None:
    cases = public.hatecheck(data, split)
    texts = [case["test_case"] for case in cases]
    flagged = {
        name: {v.text for v in Detector(protocol=name).check_all(texts) if v.verdict != "clean"}
        for name in ("glyphsafe", "paper")
    }
    members_of, lists = groups(cases), Detector(classifier="none")
    counter = members_of["counter-speech"] = members_of["counter_quote_nh"] + members_of["counter_ref_nh"]
    members_of["  with no listed word"] = [text for text in counter if not lists.check(text).findings]
    table = Table("flagged", "of", *flagged)
    for name, members in members_of.items():
        shares = (sum(text in found for text in members) / len(members) for found in flagged.values())
        table.add_row(name, str(len(members)), *(f"{share:.1%}" for share in shares))
    Console().print(table)


if __name__ == "__main__":
    main()
