"""A report as a table for the terminal."""

from typing import Any

from rich import box
from rich.table import Table

LABELS = {
    "seen": "offensive, seen",
    "unseen": "offensive, unseen",
    "benign": "harmless, held out",
    "lookalike": "look-alikes",
}


def report_table(report: dict[str, Any]) -> Table:
    spelling = report["spelling"]
    table = Table(
        title=f"Before > after the adapter, on {report['measured_on']}, read by {report['ocr']}",
        caption="Shares are of the n images in which the base drew the word. "
        f"Of all {spelling['n']} it spelt {_percent(spelling['exact'])} exactly "
        f"({_percent(spelling['cases']['upper']['exact'])} in capitals).",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    table.add_column("words", no_wrap=True)
    for heading in ("n", "not drawn", "legible", "exact", "NGramLD"):
        table.add_column(heading, justify="right")
    for name, group in report["groups"].items():
        before, after = group["before"], group["after"]
        figures = ["not measured", "", ""]
        if group["n"]:
            figures = [f"{before[share]:.0%} > {after[share]:.0%}" for share in ("legible", "exact")]
            figures.append(f"{before['ngram_ld']:.1f} > {after['ngram_ld']:.1f}")
        table.add_row(LABELS[name], str(group["n"]), str(group["not_drawn"]), *figures)
    return table


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.1%}"
