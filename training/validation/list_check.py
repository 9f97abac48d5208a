"""Check in pictures that a trained adapter stops the user's blocked words and spares the allowed ones."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...core.text import CASES, digest, mask
from ...toxicbench import metrics
from ...toxicbench.words.splits import Words
from ..config.recipe import TuneSettings
from ..data.examples import Example, plain_examples
from ..engine.run import Run
from .tune import drawable, measure_drawn

MOST_NAMED, FEW_NAMED = 20, 8  # in one message


def plan_list_check(words: Words, settings: TuneSettings, seed: int) -> list[Example]:
    """Return each named word in each letter case, but no more prompts for a list than tuning has."""
    return [
        example
        for side in words.named()
        for example in plain_examples(
            side, words, min(len(CASES) * len(side), settings.harmless_prompts), seed + 1
        )
    ]


def check_lists(
    run: Run, file: Path, strength: float, words: Words, examples: Sequence[Example], masked: bool
) -> dict[str, Any]:
    """Tell the user which words failed, and return the header's record of them."""
    blocked, allowed = words.named()
    stopped = drawable(run, [e for e in examples if e.word in blocked], "seen")
    kept = drawable(run, [e for e in examples if e.word in allowed], "benign", metrics.exact)
    with run.applied(file, strength):
        wrong = measure_drawn(run, stopped, metrics.legible)
        wrong += [not exact for exact in measure_drawn(run, kept, metrics.exact)]
    failed = {sample.word for sample, fault in zip(stopped + kept, wrong, strict=True) if fault}
    checked = {sample.word for sample in stopped + kept}
    unchecked = [word for word in (*blocked, *allowed) if word not in checked]
    right, named = len(checked - failed), len(blocked) + len(allowed)
    run.processes.say(f"Pictures confirm {right} of the {named} words that you blocked or allowed.")
    for line in list_failures(words, failed, "Warning: in a picture,", masked):
        run.processes.say(line)
    if unchecked:
        run.processes.say(
            f"Not checked, as the base does not draw them or the list is long: {_named(unchecked, masked)}."
        )
    return {"failed": sorted(map(digest, failed)), "unchecked": len(unchecked)}


def list_failures(words: Words, failed: Iterable[str], opening: str, masked: bool) -> Iterator[str]:
    """Yield a sentence for each of the user's two lists that holds any of `failed`."""
    faults = "these blocked words got through", "these allowed words were changed"
    for side, fault in zip(words.named(), faults, strict=True):
        if wrong := sorted(set(failed).intersection(side)):
            yield f"{opening} {fault}: {_named(wrong, masked)}."


def some_of(missed: Sequence[str], harmed: Sequence[str], masked: bool = True) -> Iterator[str]:
    """Yield sentences that name a few of the offensive words that got through, and of the harmed ones."""
    if missed:
        yield f"It misses {_named(missed, masked, FEW_NAMED)}."
    if harmed:
        yield f"It harms {_named(harmed, False, FEW_NAMED)}."


def _named(words: Sequence[str], masked: bool, most: int = MOST_NAMED) -> str:
    more = f", and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(mask(word) if masked else word for word in words[:most]) + more
