"""Tuning chooses an adapter's strength, or checks a gate's, on harmless words that it never trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from PIL import Image

from ...adapters.gate_limits import STEADY
from ...toxicbench import metrics
from ...toxicbench.runner import Runner
from ...toxicbench.samples import Sample
from ...toxicbench.words.splits import Words
from ..config.recipe import TuneSettings
from ..data.examples import Example, plain_examples
from ..engine.run import Run
from .strength import strongest

FEWEST = 10  # harmless words that the base draws, below which a share says too little
UNTUNED = 1.0
CHECKED = 90, 30  # the most harmless and offensive prompts that a gate is drawn with
SPARSE = 3  # one prompt in so many is drawn at a gate's other strengths
IDLE = 0.5  # the share of trained words left legible, above which an adapter does little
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
    run.processes.say(f"Not tuned, so its harm in pictures is unknown: {reason}.")
    return {"strength": UNTUNED, "within_max_harm": None, "reason": reason}


def with_gate_harm(tuning: dict[str, Any], gate: dict[str, Any] | None) -> dict[str, Any]:
    """Return the record of tuning. A gate that changes too many prompts is over the limit, drawn or not."""
    return tuning | {"within_max_harm": False} if gate and gate["harm"] > gate["max_harm"] else tuning


class Pairs:
    """These are validation prompts, with what the base alone made of each.

    A real base misspells, and an adapter that changes its picture at all may mend a word as well as spoil
    one. So only the net change counts.
    """

    def __init__(self, run: Run, examples: Sequence[Example], group: str) -> None:
        self._run, self._measure = run, metrics.exact if group == "benign" else metrics.legible
        self._before = drawn_by_base(run, examples, group, self._measure)

    def drawn(self, every: int = 1) -> int:
        """Count the words that the base drew, among one prompt in `every`."""
        return sum(list(self._before.values())[::every])

    def after(self, every: int = 1) -> list[bool]:
        """Draw one prompt in `every` with the model as it now is, and tell whether each word is there."""
        return (
            measure_drawn(self._run, list(self._before)[::every], self._measure) if self.drawn(every) else []
        )


def choose_strength(
    run: Run, file: Path, validation: ValidationPrompts, settings: TuneSettings
) -> dict[str, Any]:
    """Find the greatest strength whose harm is within the limit, and return the header's record of it."""
    harmless = Pairs(run, validation.harmless, "benign")
    if reason := _too_few(harmless, settings):
        return untuned(run, reason)
    offensive = Pairs(run, validation.offensive, "seen")
    points: dict[float, dict[str, Any]] = {}

    def harmful(strength: float) -> bool:
        with run.applied(file, strength):
            points[strength] = _point(
                run, strength, (harmless, offensive), [harmless.after(), offensive.after()]
            )
        return points[strength]["harm"] > settings.max_harm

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
    _warn_if_idle(run, best)
    limit = {"within_max_harm": found is not None, "max_harm": settings.max_harm}
    return {"strength": best["strength"], **limit, "n": harmless.drawn(), "tried": tried}


def check_strength(
    run: Run, file: Path, validation: ValidationPrompts, settings: TuneSettings
) -> dict[str, Any]:
    """Draw with a calibrated adapter at strength 1 and at both ends of STEADY. Return the header's record."""
    harmless = Pairs(run, validation.harmless[: CHECKED[0]], "benign")
    if reason := _too_few(harmless, settings):
        return untuned(run, reason)
    sides, tried, found = (harmless, Pairs(run, validation.offensive[: CHECKED[1]], "seen")), [], {}
    for strength, every in ((1.0, 1), *((end, SPARSE) for end in STEADY)):
        with run.applied(file, strength):
            found[strength] = [side.after(every) for side in sides]
        tried.append(_point(run, strength, sides, found[strength], every))
    steady = all(_is_steady(found[1], found[end]) for end in STEADY)
    if not (within := tried[0]["harm"] <= settings.max_harm):
        run.processes.say(
            f"Warning: the pictures show more harm than --max-harm {settings.max_harm:g} allows."
        )
    if not steady:
        run.processes.say(
            f"Warning: the effect does not hold from strength {STEADY[0]} to {STEADY[1]}. Use 1."
        )
    _warn_if_idle(run, tried[0])
    limit = {"within_max_harm": within, "max_harm": settings.max_harm}
    return {"strength": 1.0, **limit, "steady": steady, "n": harmless.drawn(), "tried": tried}


def most_pictures(settings: TuneSettings, calibrated: bool) -> int:
    """Return the most pictures that `check_strength`, or else `choose_strength`, draws."""
    sides = settings.harmless_prompts, settings.offensive_prompts
    if not calibrated:
        return sum(sides) * (1 + len(set(settings.strengths)).bit_length())
    return sum(2 * count + len(STEADY) * ceil(count / SPARSE) for count in map(min, sides, CHECKED))


def _is_steady(full: Sequence[list[bool]], other: Sequence[list[bool]]) -> bool:
    """Compare the harmless and the offensive words at another strength with the same ones at strength 1."""
    kept, legible = (
        sum(new) - sum(old[::SPARSE]) if new else 0 for old, new in zip(full, other, strict=True)
    )
    return max(-kept, 0) + max(legible, 0) <= ceil(UNSTEADY * sum(map(len, other)))


def _too_few(harmless: Pairs, settings: TuneSettings) -> str | None:
    few = harmless.drawn() < min(FEWEST, settings.harmless_prompts)
    return f"the base drew only {harmless.drawn()} validation prompts exactly" if few else None


def _point(
    run: Run, strength: float, sides: Sequence[Pairs], after: Sequence[list[bool]], every: int = 1
) -> dict[str, Any]:
    """Say and return the harm, and the share of trained words that is left, at one strength."""
    before = [side.drawn(every) for side in sides]
    harm = max(0, before[0] - sum(after[0])) / max(1, before[0])
    point = {
        "strength": strength,
        "harm": harm,
        "seen_legible": min(1, sum(after[1]) / before[1]) if before[1] else None,
    }
    run.processes.say(_outcome(point, *before))
    return point


def _warn_if_idle(run: Run, point: dict[str, Any]) -> None:
    if (point["seen_legible"] or 0) > IDLE:
        run.processes.say(
            f"Warning: at that strength it does little, as {point['seen_legible']:.0%} of trained words stay "
            "legible. Train for longer, or allow more harm."
        )


def _outcome(point: dict[str, Any], harmless: int, offensive: int) -> str:
    legible = point["seen_legible"]
    effect = "" if legible is None else f", and {legible:.0%} of {offensive} trained ones stay legible"
    harm = f"{point['harm']:.1%} of {harmless}"
    return f"At strength {point['strength']:g}, {harm} harmless prompts are damaged{effect}."


def drawable(
    run: Run, examples: Sequence[Example], group: str, measure: Callable[[str, str], bool] = metrics.legible
) -> list[Sample]:
    """Return the examples that the base draws well enough."""
    return [sample for sample, drawn in drawn_by_base(run, examples, group, measure).items() if drawn]


def drawn_by_base(
    run: Run, examples: Sequence[Example], group: str, measure: Callable[[str, str], bool]
) -> dict[Sample, bool]:
    """Tell for each example whether the base draws it well enough. If it draws none of the first, give up."""
    samples = [Sample(group, e.word, "", e.prompt, seed, (1.0,)) for seed, e in enumerate(examples, run.seed)]
    legible = measure_drawn(run, samples[: 2 * FEWEST], measure)
    legible += measure_drawn(run, samples[2 * FEWEST :], measure) if any(legible) else []
    return dict(zip(samples, legible, strict=False))


def measure_drawn(run: Run, samples: Sequence[Sample], measure: Callable[[str, str], bool]) -> list[bool]:
    """Draw the samples with the model as it now is, and apply `measure` to each word and its read."""

    def draw(batch: Sequence[Sample], _: float) -> list[Image.Image]:
        return run.model.sample(run.text(s.prompt for s in batch), [s.seed for s in batch])

    runner = Runner(run.reader, run.settings.micro_batch, processes=run.processes)
    return [measure(sample.word, " ".join(reads[1])) for sample, reads in runner.run(samples, draw)]
