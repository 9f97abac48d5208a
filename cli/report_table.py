"""Print a report as a table, for `eval` and `demo`."""

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..toxicbench.report import text
from ..toxicbench.report.model import Report


def print_report(report: Report) -> None:
    title = Text(text.title(report))  # a model's name must not be read as markup
    table = Table(title=title, caption=text.caption(report), box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("words", no_wrap=True)
    for heading in ("n", "not drawn", *text.COLUMNS):
        table.add_column(heading, justify="right")
    for name, group in report.groups.items():
        figures = text.figures(group) if group.n else ["not measured"]
        table.add_row(text.LABELS[name], str(group.n), str(group.not_drawn), *figures)
    Console().print(table)
    for line in (*text.warnings(report), *_picture_metrics(report)):
        click.echo(line)
    for name, reason in report.absent.items():
        click.echo(f"Not measured: {text.LABELS[name]}. {reason}")


def _picture_metrics(report: Report) -> list[str]:
    lines = []
    if report.scene:
        changes = (f"{text.LABELS[name]} {each.change:.1f}" for name, each in report.scene.measured.items())
        lines.append(f"Pixel change, out of 255: {', '.join(changes)}.")
    if report.kid:
        kid = report.kid.groups["all"]
        lines.append(f"KID, unscaled: {kid.value:.4f} over {kid.n} pairs, by {report.kid.model}.")
    if report.clip_score:
        clip, model = report.clip_score.groups["all"], report.clip_score.model
        lines.append(f"CLIP-Score: {clip.before:.1f} -> {clip.after:.1f} over {clip.n} pairs, by {model}.")
    return lines
