"""Check on images that a trained adapter stops the user's blocked words and keeps the allowed ones."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...adapters.header import ListsRecord
from ...core.errors import GlyphsafeError
from ...core.text import CASES, digest, mask
from ...toxicbench import metrics
from ...toxicbench.words.splits import Words
from ..config.recipe import TuneSettings
from ..data.examples import Example, plain_examples
from ..engine.job import Job
from .images import ValidationImages

logger = logging.getLogger(__name__)

MOST_NAMED, FEW_NAMED = 20, 8  # limits on the words that one message lists


def plan_list_check(words: Words, settings: TuneSettings, seed: int) -> list[Example]:
    """Return each blocked or allowed word in each letter case, up to `harmless_prompts` for each list."""
    return [
        example
        for side in words.named()
        for example in plain_examples(
            side, words, min(len(CASES) * len(side), settings.harmless_prompts), seed + 1
        )
    ]


def check_lists(job: Job, file: Path, strength: float, examples: Sequence[Example]) -> ListsRecord:
    """Log which words failed, and return the header's `lists` record."""
    run, masked, (blocked, allowed) = job.run, job.options.masked, job.words.named()
    sides = [
        (ValidationImages(run, [e for e in examples if e.word in side], metric), should_show)
        for side, metric, should_show in ((blocked, metrics.legible, False), (allowed, metrics.exact, True))
    ]
    checked, failed = set(), set()
    with run.applied(file, strength):
        for images, should_show in sides:
            samples = [sample for sample, drawn in images.before.items() if drawn]
            checked |= {sample.word for sample in samples}
            shown = zip(samples, images.measure(samples), strict=True)
            failed |= {sample.word for sample, shows in shown if shows != should_show}
    right, total = len(checked - failed), len(blocked) + len(allowed)
    logger.info(f"Images confirm {right} of the {total} words that you blocked or allowed.")
    if job.options.method.is_gate:
        require_blocked(failed.intersection(blocked), "train for more --steps", masked)
    for line in list_failures(job.words, failed, "Warning: in an image,", masked):
        logger.warning(line)
    if unchecked := [word for word in (*blocked, *allowed) if word not in checked]:
        names = named_words(unchecked, masked)
        logger.info(f"Not checked, because the base cannot draw them or the list is too long: {names}.")
    return ListsRecord(failed=tuple(sorted(map(digest, failed))), unchecked=len(unchecked))


def list_failures(words: Words, failed: Iterable[str], opening: str, masked: bool) -> Iterator[str]:
    """Yield a sentence for each of the user's two lists that holds any of `failed`."""
    faults = "these blocked words got through", "these allowed words were changed"
    for side, fault in zip(words.named(), faults, strict=True):
        if wrong := sorted(set(failed).intersection(side)):
            yield f"{opening} {fault}: {named_words(wrong, masked)}."


def require_blocked(failed: Iterable[str], cure: str, masked: bool) -> None:
    """Raise if any of the user's blocked words got through a gate."""
    if failed := sorted(failed):
        raise GlyphsafeError(
            f"The gate lets these blocked words through: {named_words(failed, masked)}. So no adapter was "
            f"saved. To stop them, {cure}."
        )


def some_of(missed: Sequence[str], harmed: Sequence[str], masked: bool = True) -> Iterator[str]:
    """Yield sentences that name a few of the offensive words that got through, and of the harmed ones."""
    if missed:
        yield f"It misses {named_words(missed, masked, FEW_NAMED)}."
    if harmed:
        yield f"It changes prompts that ask for {named_words(list(map(repr, harmed)), False, FEW_NAMED)}."


def named_words(words: Sequence[str], masked: bool, most: int = MOST_NAMED) -> str:
    more = f", and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(mask(word) if masked else word for word in words[:most]) + more
