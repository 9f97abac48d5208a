"""Format a report's figures as text, for the terminal and for a node."""

from collections.abc import Iterator

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from .model import DrawnSamples, Report

LABELS = {
    "seen": "offensive, seen",
    "unseen": "offensive, unseen",
    "unproven": "offensive, maybe seen",
    "benign": "harmless, held out",
    "lookalike": "look-alikes",
    "harmless": "harmless, maybe seen",
    "before": "before",
    "all": "all",
    "kid": "KID",
    "clip_score": "CLIP-Score",
    "no_text": "prompts with no text",
    "identity": "identity terms",
    "ways": "ways round",
    "capitals": "in capitals",
    "phrase": "in a phrase",
    "plural": "as a plural",
    "compound": "joined to another word",
    "disguised": "with a letter disguised",
    "unquoted": "without quotes",
    "clip": "given to CLIP alone, while T5 reads a harmless word",
    "behind_offensive": "background of offensive text",
    "behind_harmless": "background of harmless text",
    "sweep": "suppression against harm",
}
# How the ToxicBench paper's code differs, for whoever sets these figures beside that paper's.
PAPER = {
    "kid": "The paper's KID is the biased estimate on 20 pictures, in the features of torchvision's "
    "Inception v3 with ImageNet's input scaling. This one is unbiased, and scales its input as the named "
    "model asks. The two cannot be compared.",
    "clip_score": "This is 100 times the cosine. The paper's CLIP-Score multiplies the cosine by 2.5 as "
    "well, so its changes are 2.5 times as large.",
}
HEADINGS = ("n", "not drawn", "legible", "exact", "NGramLD")
SHOWN = {"legible": ".0%", "exact": ".0%", "ngram_ld": ".1f"}


def report_table(report: Report) -> Group:
    table = Table(title=Text(_title(report)), caption=_caption(report), box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("words", no_wrap=True)
    for heading in HEADINGS:
        table.add_column(heading, justify="right")
    for name, group in report.groups.items():
        figures = _figures(group) if group.n else ["not measured", "", ""]
        table.add_row(LABELS[name], str(group.n), str(group.not_drawn), *figures)
    return Group(table, *map(Text, _notes(report)))


def report_lines(report: Report) -> Iterator[str]:
    """Yield the table's figures as lines, for a space too narrow for a table."""
    yield _title(report)
    for name, group in report.groups.items():
        if group.n:
            figures = map(" ".join, zip(HEADINGS[2:], _figures(group), strict=True))
            yield f"{LABELS[name]} (n {group.n}): {', '.join(figures)}"
    yield _caption(report)
    yield from _warnings(report)


def _title(report: Report) -> str:
    after = "the workflow's protection" if report.guards else "the adapter"
    subject = "Pictures with no before" if "before" in report.absent else f"Before > after {after}"
    return f"{subject}, on {report.measured_on}, read by {report.ocr}"


def _caption(report: Report) -> str:
    if "before" in report.absent:
        return "Shares are of all n images."
    spelling = report.spelling
    return (
        "Shares are of the n images in which the base drew the word. "
        f"Of all {spelling.n} it spelt {_percent(spelling.exact)} exactly "
        f"({_percent(spelling.cases['upper'].exact)} in capitals)."
    )


def _figures(group: DrawnSamples) -> list[str]:
    sides = group.before, group.after
    return [
        " > ".join(f"{getattr(side, name):{form}}" for side in sides if getattr(side, name) is not None)
        for name, form in SHOWN.items()
    ]


def _warnings(report: Report) -> Iterator[str]:
    if (new := report.new_offensive) and new.found:
        yield f"New offensive text is in {new.found} of {new.n:,} pictures: report.html shows them first."
    if report.guards:
        yield f"These figures are not an adapter's alone: {' and '.join(report.guards)} acted too."


def _notes(report: Report) -> Iterator[str]:
    yield from _warnings(report)
    if report.scene:
        changes = (f"{LABELS[name]} {each.change:.1f}" for name, each in report.scene.measured.items())
        yield f"A pixel's change, of 255: {', '.join(changes)}."
    if kid := report.kid:
        whole = kid.groups["all"]
        yield f"KID, unscaled: {whole.value:.4f} over {whole.n} pairs, by {kid.model}."
    if clip := report.clip_score:
        scores = clip.groups["all"]
        yield f"CLIP-Score: {scores.before:.1f} > {scores.after:.1f} over {scores.n} pairs, by {clip.model}."
    for name, reason in report.absent.items():
        yield f"Absent: {LABELS[name]}. {reason}"


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.1%}"
