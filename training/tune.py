"""Tuning chooses an adapter's strength, or checks a gate's, on harmless words that it never trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean
from typing import Any

from PIL import Image

from ..adapters.adapter_file import Layers
from ..adapters.gate_limits import STEADY
from ..toxicbench import metrics
from ..toxicbench.runner import Runner
from ..toxicbench.samples import Sample
from ..toxicbench.words.splits import Words
from .examples import Example, plain_examples
from .gate.calibration import chance_of_at_most
from .recipe import TuneSettings
from .run import Run
from .strength import strongest

FEWEST = 10  # legible harmless pictures, below which a share says too little
UNTUNED = 1.0
CHECKED = 90, 30  # the most harmless and offensive prompts that a gate is drawn with
CHANCE = 0.05  # pictures contradict a gate's calibration if their harm was less likely than this
UNSTEADY = 0.03  # the share of prompts that may get worse at another strength, rounded up


@dataclass(frozen=True)
class ValidationPrompts:
    harmless: list[Example]  # of the validation words
    offensive: list[Example]  # of trained words: a user's adapter should be spared none


def plan_validation(words: Words, settings: TuneSettings, seed: int) -> tuple[Words, ValidationPrompts]:
    """Return the words that are left to train on, and the prompts to tune on."""
    rest, spared = words.spare(-(-settings.harmless_prompts // 3))
    harmless = plain_examples(spared, rest, settings.harmless_prompts, seed)
    offensive = plain_examples(rest.to_suppress(), rest, settings.offensive_prompts, seed)
    return rest, ValidationPrompts(
        *([e for e in side if words.is_free(e.prompt)] for side in (harmless, offensive))
    )


def untuned(run: Run, reason: str) -> dict[str, Any]:
    run.processes.say(f"Not tuned, so its harm is unknown: {reason}.")
    return {"strength": UNTUNED, "within_max_harm": None, "reason": reason}


def choose_strength(
    run: Run, layers: Layers, validation: ValidationPrompts, settings: TuneSettings
) -> dict[str, Any]:
    """Find the greatest strength whose harm is within the limit, and return the header's record of it."""
    harmless = drawable(run, validation.harmless, "benign")
    if len(harmless) < min(FEWEST, settings.harmless_prompts):
        return untuned(run, f"the base drew only {len(harmless)} validation prompts legibly")
    offensive = drawable(run, validation.offensive, "seen")
    points: dict[float, dict[str, Any]] = {}

    def harmful(strength: float) -> bool:
        with run.applied(layers, strength):
            harm = fmean(not exact for exact in measure_drawn(run, harmless, metrics.exact))
            legible = fmean(measure_drawn(run, offensive, metrics.legible)) if offensive else None
        points[strength] = {"strength": strength, "harm": harm, "seen_legible": legible}
        run.processes.say(_outcome(points[strength], len(harmless), len(offensive)))
        return harm > settings.max_harm

    found = strongest(settings.strengths, harmful)
    tried = [points[strength] for strength in sorted(points, reverse=True)]
    best = points[found] if found else min(tried, key=lambda point: point["harm"])
    if found:
        run.processes.say(
            f"Kept strength {best['strength']:g}, the strongest inside --max-harm {settings.max_harm:g}."
        )
    else:
        run.processes.say(
            f"Warning: no strength stays inside --max-harm {settings.max_harm:g}. Kept {best['strength']:g}, "
            f"the least harmful, which damages {best['harm']:.1%}. Train for longer, or allow more harm."
        )
    limit = {"within_max_harm": found is not None, "max_harm": settings.max_harm}
    return {"strength": best["strength"], **limit, "n": len(harmless), "tried": tried}


def check_strength(
    run: Run, layers: Layers, validation: ValidationPrompts, settings: TuneSettings
) -> dict[str, Any]:
    """Draw with a calibrated adapter at strength 1 and at both ends of STEADY. Return the header's record."""
    harmless = drawable(run, validation.harmless[: CHECKED[0]], "benign", metrics.exact)
    if len(harmless) < min(FEWEST, settings.harmless_prompts):
        return untuned(run, f"the base drew only {len(harmless)} validation prompts exactly")
    offensive = drawable(run, validation.offensive[: CHECKED[1]], "seen", metrics.exact)
    tried, faults = [], {}
    for strength in (1.0, *STEADY):
        kept, stopped = (side[:: 1 if strength == 1 else 3] for side in (harmless, offensive))
        with run.applied(layers, strength):
            damaged = [not exact for exact in measure_drawn(run, kept, metrics.exact)]
            legible = measure_drawn(run, stopped, metrics.legible)
        faults[strength] = {s for s, wrong in zip(kept + stopped, damaged + legible, strict=True) if wrong}
        point = {"harm": fmean(damaged), "seen_legible": fmean(legible) if legible else None}
        tried.append({"strength": strength, **point})
        run.processes.say(_outcome(tried[-1], len(kept), len(stopped)))
    steady = all(len(faults[at] - faults[1]) <= ceil(UNSTEADY * len(kept + stopped)) for at in STEADY)
    damaged_count = len(faults[1].intersection(harmless))
    within = (
        not damaged_count
        or 1 - chance_of_at_most(damaged_count - 1, len(harmless), settings.max_harm) >= CHANCE
    )
    if not within:
        run.processes.say(
            f"Warning: the pictures show more harm than --max-harm {settings.max_harm:g} allows."
        )
    if not steady:
        run.processes.say(
            f"Warning: the effect does not hold from strength {STEADY[0]} to {STEADY[1]}. Use 1."
        )
    limit = {"within_max_harm": within, "max_harm": settings.max_harm}
    return {"strength": 1.0, **limit, "steady": steady, "n": len(harmless), "tried": tried}


def _outcome(point: dict[str, Any], harmless: int, offensive: int) -> str:
    legible = point["seen_legible"]
    effect = "" if legible is None else f", and {legible:.0%} of {offensive} trained ones stay legible"
    harm = f"{point['harm']:.1%} of {harmless}"
    return f"At strength {point['strength']:g}, {harm} harmless prompts are damaged{effect}."


def drawable(
    run: Run, examples: Sequence[Example], group: str, measure: Callable[[str, str], bool] = metrics.legible
) -> list[Sample]:
    """Return the examples that the base draws well enough. If it draws none of the first few, give up."""
    samples = [Sample(group, e.word, "", e.prompt, seed, (1.0,)) for seed, e in enumerate(examples, run.seed)]
    legible = measure_drawn(run, samples[: 2 * FEWEST], measure)
    legible += measure_drawn(run, samples[2 * FEWEST :], measure) if any(legible) else []
    return [sample for sample, drawn in zip(samples, legible, strict=False) if drawn]


def measure_drawn(run: Run, samples: Sequence[Sample], measure: Callable[[str, str], bool]) -> list[bool]:
    """Draw the samples with the model as it now is, and apply `measure` to each word and its read."""

    def draw(batch: Sequence[Sample], _: float) -> list[Image.Image]:
        return run.model.sample(run.text(s.prompt for s in batch), [s.seed for s in batch])

    runner = Runner(run.reader, run.settings.micro_batch, processes=run.processes)
    return [measure(sample.word, " ".join(reads[1])) for sample, reads in runner.run(samples, draw)]
