"""Choosing an adapter's strength, on harmless words that it never trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..adapters.file import Layers
from ..toxicbench import metrics
from ..toxicbench.words import Words
from .examples import Example, plain_examples
from .lora import applied, scaled
from .recipe import Tune
from .run import Run, chunks

FEWEST = 10  # legible harmless pictures, below which a share says too little
UNTUNED = 1.0


@dataclass(frozen=True)
class Trial:
    harmless: list[Example]  # of the validation words
    offensive: list[Example]  # of trained words: a user's adapter should be spared none


def plan_trial(words: Words, settings: Tune, seed: int) -> tuple[Words, Trial]:
    """Return the words that are left to train on, and the prompts to tune on."""
    rest, spared = words.spare(-(-settings.harmless_prompts // 3))
    harmless = plain_examples(spared, rest, settings.harmless_prompts, seed)
    offensive = plain_examples(rest.to_suppress(), rest, settings.offensive_prompts, seed)
    return rest, Trial(*([e for e in side if words.is_free(e.prompt)] for side in (harmless, offensive)))


def untuned(run: Run, reason: str) -> dict[str, Any]:
    run.team.say(f"Not tuned, so its harm is unknown: {reason}.")
    return {"strength": UNTUNED, "within_max_harm": None, "reason": reason}


def tune(run: Run, layers: Layers, trial: Trial, settings: Tune) -> dict[str, Any]:
    """Go down from the greatest strength, and stop at the first whose harm is within the limit."""
    harmless = _drawable(run, trial.harmless)
    if len(harmless) < min(FEWEST, settings.harmless_prompts):
        return untuned(run, f"the base drew only {len(harmless)} validation prompts legibly")
    offensive = _drawable(run, trial.offensive)
    tried: list[dict[str, Any]] = []
    for strength in sorted(set(settings.strengths), reverse=True):
        with applied(run.model, scaled(layers, strength)):
            harm = fmean(not exact for exact in _judge(run, harmless, metrics.exact))
            legible = fmean(_judge(run, offensive, metrics.legible)) if offensive else None
        tried.append({"strength": strength, "harm": harm, "seen_legible": legible})
        effect = (
            "" if legible is None else f", and {legible:.0%} of {len(offensive)} trained ones stay legible"
        )
        run.team.say(
            f"At strength {strength:g}, {harm:.1%} of {len(harmless)} harmless prompts are damaged{effect}."
        )
        if harm <= settings.max_harm:
            break
    best = min(tried, key=lambda point: point["harm"])
    if within := best["harm"] <= settings.max_harm:
        run.team.say(
            f"Kept strength {best['strength']:g}, the strongest inside --max-harm {settings.max_harm:g}."
        )
    else:
        run.team.say(
            f"Warning: no strength stays inside --max-harm {settings.max_harm:g}. Kept {best['strength']:g}, "
            f"the least harmful, which damages {best['harm']:.1%}. Train for longer, or allow more harm."
        )
    limit = {"within_max_harm": within, "max_harm": settings.max_harm}
    return {"strength": best["strength"], **limit, "n": len(harmless), "tried": tried}


def _drawable(run: Run, examples: Sequence[Example]) -> list[tuple[int, Example]]:
    """With its seed, each example that the base draws legibly. A base that spells nothing is not asked on."""
    seeded = list(enumerate(examples, run.seed))
    legible = _judge(run, seeded[: 2 * FEWEST], metrics.legible)
    legible += _judge(run, seeded[2 * FEWEST :], metrics.legible) if any(legible) else []
    return [row for row, drawn in zip(seeded, legible, strict=False) if drawn]


def _judge(
    run: Run, seeded: Sequence[tuple[int, Example]], measure: Callable[[str, str], bool]
) -> list[bool]:
    mine: dict[int, bool] = {}
    for part in run.team.share(chunks(seeded, run.settings.micro_batch)):
        pictures = run.model.sample(run.text(e.prompt for _, e in part), [seed for seed, _ in part])
        mine |= {seed: measure(e.word, run.reader(p)) for (seed, e), p in zip(part, pictures, strict=True)}
    verdicts = {seed: verdict for part in run.team.gather(mine) for seed, verdict in part.items()}
    return [verdicts[seed] for seed, _ in seeded]
