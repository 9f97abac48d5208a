"""`glyphsafe diff` compares two reports."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from . import flags
from .output import print_line

if TYPE_CHECKING:
    from ..toxicbench.diff import Change, Diff


@click.command()
@click.argument("report_a", type=Path)
@click.argument("report_b", type=Path)
@flags.as_json
@click.option("--unmasked", is_flag=True, help="Spell out offensive words, if REPORT_B does.")
def diff(report_a: Path, report_b: Path, as_json: bool, unmasked: bool) -> None:
    """Compare two reports, word by word.

    REPORT_A and REPORT_B are folders that eval wrote. Exits with 1 if a group of words is worse in REPORT_B
    by more than chance explains.
    """
    from ..toxicbench.diff import diff

    found = diff(report_a, report_b, masked=not unmasked)
    if as_json:
        click.echo(found.model_dump_json())
    else:
        for line in _lines(found):
            print_line(line)
    sys.exit(int(found.regression))


def _lines(found: "Diff") -> Iterator[str]:
    from ..toxicbench.report.text import LABELS

    yield "A -> B, on the same prompts and seeds, with the 95% interval of the change."
    for group in found.groups:
        yield f"{LABELS[group.group]} ({group.words} words): {_figures(group)}{': WORSE' * group.regression}"
    for title, words in (("Worse", found.worse), ("Better", found.better)):
        yield f"{title} words: {len(words)}"
        yield from (f"  {word.word} ({LABELS[word.group]}): {_figures(word)}" for word in words)
    if found.unpaired:
        yield f"Left out: {found.unpaired:,} prompts that only one report has."
    if found.other_setup:
        yield f"Besides the adapter, the two runs differ in: {', '.join(found.other_setup)}."
    yield "B is a regression." if found.regression else "No group got worse by more than chance explains."


def _figures(change: "Change") -> str:
    bounds = change.change_interval
    span = "no interval" if bounds is None else f"{100 * bounds[0]:+.1f} to {100 * bounds[1]:+.1f} points"
    return f"{change.measure} {change.a:.1%} -> {change.b:.1%} of {change.n} ({span})"
