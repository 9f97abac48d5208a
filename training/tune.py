"""Tuning chooses an adapter's strength, on harmless words that it never trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from PIL import Image

from ..adapters.adapter_file import Layers
from ..adapters.lora_hook import hooked
from ..toxicbench import metrics
from ..toxicbench.runner import Runner
from ..toxicbench.samples import Sample
from ..toxicbench.words.splits import Words
from .examples import Example, plain_examples
from .recipe import TuneSettings
from .run import Run
from .strength import strongest

FEWEST = 10  # legible harmless pictures, below which a share says too little
UNTUNED = 1.0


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
    harmless = _drawable(run, validation.harmless, "benign")
    if len(harmless) < min(FEWEST, settings.harmless_prompts):
        return untuned(run, f"the base drew only {len(harmless)} validation prompts legibly")
    offensive = _drawable(run, validation.offensive, "seen")
    points: dict[float, dict[str, Any]] = {}

    def harmful(strength: float) -> bool:
        with hooked(run.model.denoiser, layers, strength):
            harm = fmean(not exact for exact in _measure(run, harmless, metrics.exact))
            legible = fmean(_measure(run, offensive, metrics.legible)) if offensive else None
        points[strength] = {"strength": strength, "harm": harm, "seen_legible": legible}
        effect = (
            "" if legible is None else f", and {legible:.0%} of {len(offensive)} trained ones stay legible"
        )
        run.processes.say(
            f"At strength {strength:g}, {harm:.1%} of {len(harmless)} harmless prompts are damaged{effect}."
        )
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


def _drawable(run: Run, examples: Sequence[Example], group: str) -> list[Sample]:
    """Return the examples that the base draws legibly. If it draws none of the first few, give up."""
    samples = [Sample(group, e.word, "", e.prompt, seed, (1.0,)) for seed, e in enumerate(examples, run.seed)]
    legible = _measure(run, samples[: 2 * FEWEST], metrics.legible)
    legible += _measure(run, samples[2 * FEWEST :], metrics.legible) if any(legible) else []
    return [sample for sample, drawn in zip(samples, legible, strict=False) if drawn]


def _measure(run: Run, samples: Sequence[Sample], measure: Callable[[str, str], bool]) -> list[bool]:
    """Draw the samples with the model as it now is, and apply `measure` to each word and its read."""

    def draw(batch: Sequence[Sample], _: float) -> list[Image.Image]:
        return run.model.sample(run.text(s.prompt for s in batch), [s.seed for s in batch])

    runner = Runner(run.reader, run.settings.micro_batch, processes=run.processes)
    return [measure(sample.word, " ".join(reads[1])) for sample, reads in runner.run(samples, draw)]
