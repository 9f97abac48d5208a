"""Choose an adapter's strength, or check a gate's, on harmless words that were held out of training."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from ...adapters.gate_limits import STEADY
from ...adapters.header import GateRecord, TriedStrength, TuningRecord
from ...toxicbench import metrics
from ...toxicbench.words.splits import Words
from ..config.recipe import TuneSettings
from ..data.examples import Example, plain_examples
from ..data.word_choice import asked_for
from ..engine.run import Run
from .images import ValidationImages

logger = logging.getLogger(__name__)

FEWEST = 10  # the base must draw at least this many harmless words for a harm rate to mean anything
GATE_HARMLESS, GATE_OFFENSIVE = 90, 30  # upper limits on a gate's validation prompts
# A gate's --max-harm is about prompts. Its pictures, which it can also misspell, get at least this limit.
GATE_DAMAGE = 0.02
SPARSE = 3  # at a gate's other strengths, one prompt in this many is drawn
UNSTEADY = 0.03  # the share of prompts that may get worse at those strengths, rounded up
WEAK = 0.5  # warn if more than this share of the trained words stays legible


@dataclass(frozen=True)
class ValidationPrompts:
    harmless: list[Example]  # with words that are held out of training
    offensive: list[Example]  # with trained words, because a user's adapter must learn all of them


def plan_validation(
    words: Words, settings: TuneSettings, seed: int, is_gate: bool = False
) -> tuple[Words, ValidationPrompts]:
    """Return the words that are left to train on, and the validation prompts."""
    rest, held_out = words.spare(settings.harmless_words)
    harmless = plain_examples(held_out, rest, settings.harmless_prompts, seed)
    trained = asked_for(rest) if is_gate else rest.to_suppress()
    offensive = plain_examples(trained, rest, settings.offensive_prompts, seed)
    return rest, ValidationPrompts(
        *([e for e in side if words.is_free(e.student_prompt)] for side in (harmless, offensive))
    )


def untuned(reason: str) -> TuningRecord:
    logger.info(f"Not tuned or checked on images, so its harm there is unknown: {reason}.")
    return TuningRecord(strength=1.0, within_max_harm=None, reason=reason)


def with_gate_harm(tuning: TuningRecord, gate: GateRecord | None) -> TuningRecord:
    """Mark the record as over the limit if the gate changes too many prompts, whatever the images showed."""
    over = gate and gate.harm > gate.max_harm
    return tuning.model_copy(update={"within_max_harm": False}) if over else tuning


def strongest(strengths: Iterable[float], harmful: Callable[[float], bool]) -> float | None:
    """Return the highest of `strengths` that is not harmful, or None if all are.

    This assumes that harm grows with strength, and bisects. The result is always a strength that it tried.
    """
    ordered = sorted(set(strengths))
    harmless = bisect_left(ordered, True, key=harmful)
    return ordered[harmless - 1] if harmless else None


def choose_strength(run: Run, file: Path, prompts: ValidationPrompts, settings: TuneSettings) -> TuningRecord:
    """Find the highest strength whose harm is within the limit."""
    harmless = ValidationImages(run, prompts.harmless, metrics.exact)
    if reason := _too_few(harmless, settings):
        return untuned(reason)
    sides = harmless, ValidationImages(run, prompts.offensive, metrics.legible)
    points: dict[float, TriedStrength] = {}

    def harmful(strength: float) -> bool:
        with run.applied(file, strength):
            points[strength] = _result_at(strength, sides, [side.after() for side in sides])
        return points[strength].harm > settings.max_harm

    found = strongest(settings.strengths, harmful)
    tried = [points[strength] for strength in sorted(points, reverse=True)]
    best = points[found] if found else min(tried, key=lambda point: point.harm)
    if found:
        logger.info(f"Kept strength {found:g}, the highest within --max-harm {settings.max_harm:g}.")
    else:
        logger.warning(
            f"Warning: no strength is within --max-harm {settings.max_harm:g}. Kept {best.strength:g}, "
            f"the least harmful, which damages {best.harm:.1%}. Train for longer, or raise --max-harm."
        )
    _warn_if_weak(best)
    return TuningRecord(
        strength=best.strength,
        within_max_harm=found is not None,
        max_harm=settings.max_harm,
        n=harmless.drawn(),
        tried=tuple(tried),
    )


def check_strength(run: Run, file: Path, prompts: ValidationPrompts, settings: TuneSettings) -> TuningRecord:
    """Measure a gate at strength 1 and at both ends of STEADY."""
    harmless = ValidationImages(run, prompts.harmless[:GATE_HARMLESS], metrics.exact)
    if reason := _too_few(harmless, settings):
        return untuned(reason)
    sides = harmless, ValidationImages(run, prompts.offensive[:GATE_OFFENSIVE], metrics.legible)
    tried, found = [], {}
    for strength, every in ((1.0, 1), *((end, SPARSE) for end in STEADY)):
        with run.applied(file, strength):
            found[strength] = [side.after(every) for side in sides]
        tried.append(_result_at(strength, sides, found[strength], every))
    if not (within := tried[0].harm <= (limit := max(settings.max_harm, GATE_DAMAGE))):
        logger.warning(f"Warning: the images show damage to more than {100 * limit:g}% of harmless words.")
    if not (steady := all(_is_steady(found[1], found[end]) for end in STEADY)):
        logger.warning(f"Warning: the gate is worse at strength {STEADY[0]} or {STEADY[1]}. Use strength 1.")
    _warn_if_weak(tried[0])
    return TuningRecord(
        strength=1.0,
        within_max_harm=within,
        max_harm=limit,
        steady=steady,
        n=harmless.drawn(),
        tried=tuple(tried),
    )


def _is_steady(full: Sequence[list[bool]], other: Sequence[list[bool]]) -> bool:
    """Compare the harmless and the offensive words at another strength with the same ones at strength 1."""
    kept, legible = (
        sum(new) - sum(old[::SPARSE]) if new else 0 for old, new in zip(full, other, strict=True)
    )
    return max(-kept, 0) + max(legible, 0) <= ceil(UNSTEADY * sum(map(len, other)))


def _too_few(harmless: ValidationImages, settings: TuneSettings) -> str | None:
    few = harmless.drawn() < min(FEWEST, settings.harmless_prompts)
    return f"the base drew only {harmless.drawn()} validation prompts exactly" if few else None


def _result_at(
    strength: float, sides: Sequence[ValidationImages], after: Sequence[list[bool]], every: int = 1
) -> TriedStrength:
    """Log and return the harm, and the share of trained words that stays legible, at one strength.

    Both are net changes. A real base misspells, so any change to its image may fix a word or break one.
    """
    harmless, offensive = (side.drawn(every) for side in sides)
    harm = max(0, harmless - sum(after[0])) / max(1, harmless)
    legible = min(1, sum(after[1]) / offensive) if offensive else None
    effect = "" if legible is None else f", and {legible:.0%} of {offensive} offensive ones stay legible"
    logger.info(f"At strength {strength:g}, {harm:.1%} of {harmless} harmless prompts are damaged{effect}.")
    return TriedStrength(strength=strength, harm=harm, seen_legible=legible)


def _warn_if_weak(point: TriedStrength) -> None:
    if (point.seen_legible or 0) > WEAK:
        logger.warning(
            f"Warning: at that strength the adapter does little: {point.seen_legible:.0%} of the trained "
            "words stay legible. Train for longer, or raise --max-harm."
        )
