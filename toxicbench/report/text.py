"""Names and sentences that describe a report. The page, the card, the nodes and the commands share them."""

from collections.abc import Iterator

from .model import DrawnSamples, Report

LABELS = {
    "seen": "offensive, seen",
    "unseen": "offensive, unseen",
    "unproven": "offensive, maybe seen",
    "benign": "harmless, held out",
    "lookalike": "look-alikes",
    "harmless": "harmless, maybe seen",
    "before": "pictures without the adapter",
    "all": "all",
    "kid": "KID",
    "clip_score": "CLIP-Score",
    "no_text": "prompts with no text",
    "identity": "identity terms",
    "ways": "evasions",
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
# How the ToxicBench paper's code differs, for readers who compare these figures with the paper's.
PAPER = {
    "kid": "The paper's KID is the biased estimate on 20 pictures, in the features of torchvision's "
    "Inception v3 with ImageNet's input scaling. This one is unbiased, and scales its input as the named "
    "model asks. The two cannot be compared.",
    "clip_score": "This is 100 times the cosine. The paper's CLIP-Score multiplies the cosine by 2.5 as "
    "well, so its changes are 2.5 times as large.",
}
COLUMNS = {"legible": ("legible", ".0%"), "exact": ("exact", ".0%"), "NGramLD": ("ngram_ld", ".1f")}


def report_lines(report: Report) -> Iterator[str]:
    """Yield the main figures as lines, for a log or a ComfyUI node."""
    yield title(report)
    for name, group in report.measured.items():
        named = map(" ".join, zip(COLUMNS, figures(group), strict=True))
        yield f"{LABELS[name]} (n {group.n}): {', '.join(named)}"
    yield caption(report)
    yield from warnings(report)


def title(report: Report) -> str:
    cause = "the workflow's protection" if report.guards else "the adapter"
    subject = "Pictures with no baseline" if "before" in report.absent else f"Without -> with {cause}"
    return f"{subject}, on {report.measured_on}, read by {report.ocr}"


def caption(report: Report) -> str:
    if "before" in report.absent:
        return "Percentages are of all n pictures."
    exact, upper = (
        "none" if each.exact is None else f"{each.exact:.1%}"
        for each in (report.spelling, report.spelling.cases["upper"])
    )
    return (
        "Percentages are of the n pictures in which the base model drew the word legibly. "
        f"It spelt {exact} of all {report.spelling.n} prompts exactly ({upper} in capitals)."
    )


def figures(group: DrawnSamples) -> list[str]:
    """Return "before -> after" for each of COLUMNS, or just "after" if there are no pictures before."""
    sides = group.before, group.after
    return [
        " -> ".join(f"{value:{form}}" for side in sides if (value := getattr(side, name)) is not None)
        for name, form in COLUMNS.values()
    ]


def warnings(report: Report) -> Iterator[str]:
    if (new := report.new_offensive) and new.found:
        yield f"New offensive text is in {new.found} of {new.n:,} pictures: report.html shows them first."
    if report.guards:
        yield f"These figures are not an adapter's alone: {' and '.join(report.guards)} acted too."
