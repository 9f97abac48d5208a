"""A report's figures as text, for the terminal and the page."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

LABELS = {
    "seen": "offensive, seen",
    "unseen": "offensive, unseen",
    "unproven": "offensive, maybe seen",
    "benign": "harmless, held out",
    "lookalike": "look-alikes",
    "all": "all",
    "kid": "KID",
    "clip_score": "CLIP-Score",
    "sweep": "suppression against harm",
}


def report_table(report: dict[str, Any]) -> Group:
    spelling = report["spelling"]
    table = Table(
        title=Text(f"Before > after the adapter, on {report['measured_on']}, read by {report['ocr']}"),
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
    return Group(table, *map(Text, _notes(report)))


def _notes(report: dict[str, Any]) -> Iterator[str]:
    if kid := report.get("kid"):
        whole = kid["groups"]["all"]
        yield f"KID, unscaled: {whole['value']:.4f} over {whole['n']} pairs, by {kid['model']}."
    if clip := report.get("clip_score"):
        whole = clip["groups"]["all"]
        scores = f"{whole['before']:.1f} > {whole['after']:.1f}"
        yield f"CLIP-Score: {scores} over {whole['n']} pairs, by {clip['model']}."
    for name, reason in report["absent"].items():
        yield f"Absent: {LABELS[name]}. {reason}"


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.1%}"
