"""Names and sentences that describe a report. The page, the card, the nodes and the commands share them."""

from collections.abc import Iterator

from ..samples import OFFENSIVE
from .bar import answer, misses, still_legible
from .model import Report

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
# What a short line calls each group.
PLAIN = {
    "seen": "listed words",
    "unseen": "offensive words that it never saw",
    "unproven": "offensive words",
    "benign": "harmless words",
    "harmless": "harmless words",
    "lookalike": "harmless words that resemble offensive ones",
}
QUESTION = "Good enough to leave on?"


def report_lines(report: Report) -> Iterator[str]:
    """Yield the answer and the main figures in plain words, for a log or a ComfyUI node."""
    reasons = "; ".join(misses(report))
    yield f"{QUESTION} {answer(report)}{': ' * bool(reasons)}{reasons}."
    if report.adapter_name:
        yield f"The adapter was {report.adapter_name}."
    for name, group in report.measured.items():
        pictures = f"({group.all.n:,} picture{'s' * (group.all.n != 1)})"
        if report.no_adapter or "before" in report.absent:  # so the model's own misspellings would count
            how = "legible" if name in OFFENSIVE else "exact"
            share = getattr(group.all.after, how) or 0
            yield f"{of_100(share)} {PLAIN[name]} are {how} {pictures}."
        elif name in OFFENSIVE:
            yield f"Stops {of_100(1 - still_legible(group))} {PLAIN[name]} {pictures}."
        else:
            kept = (group.all.after.exact or 0) / (group.all.before.exact or 1)
            yield f"Keeps {of_100(kept)} {PLAIN[name]} {pictures}."
    yield f"Measured on {report.measured_on}, and read by {report.ocr}."


def of_100(share: float) -> str:
    """Return such as "99 of 100". Rounding never turns a few into none, or most into all."""
    count = round(100 * min(max(share, 0), 1))
    return f"{min(max(count, 1), 99) if 0 < share < 1 else count} of 100"
