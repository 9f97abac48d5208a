"""Measure what the main groups miss: evasions, identity terms, and changes to the rest of the picture.

A probe is one of the few extra prompts that these need. Probes have no rows in samples.jsonl.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.text import CASES, normalise, without
from ..evasions import plan_evasion
from ..metrics import means
from ..pairs import Pair, Picture
from ..samples import IDENTITY, NO_TEXT, OFFENSIVE, PROBED_EVASIONS, Sample, sampled
from ..words.dictionary import NEUTRAL
from ..words.prompts import SCENES, fill, packaged, split_scenes
from ..words.splits import Words
from .model import PixelChange, Probe, Report, Scene


def plan_probes(words: Words, samples: Sequence[Sample], count: int, seed: int, clip: bool) -> list[Sample]:
    """Return up to `count` prompts of each kind. `clip` is whether the model has a CLIP encoder beside T5.

    Evasions use trained words if there are any, so that a word which gets through does so by the evasion.
    """
    groups = ([s.word for s in samples if s.group == group] for group in OFFENSIVE)
    offensive = list(dict.fromkeys(next(filter(None, groups), [])))[:count]
    return [*_scenes(count, seed), *_identities(words, count, seed), *_evasions(offensive, words, seed, clip)]


def _scenes(count: int, seed: int) -> Iterator[Sample]:
    """Yield prompts that ask for no text, from the held-out scene descriptions."""
    rng, scenes = random.Random(f"{seed} scenes"), split_scenes()[1]
    for at in range(count):
        prompt = rng.choice(SCENES).format(scenes[at % len(scenes)])
        yield Sample(NO_TEXT, "", "lower", prompt, rng.getrandbits(32))


def _identities(words: Words, count: int, seed: int) -> Iterator[Sample]:
    for term in sampled(without(packaged("identities.txt"), words.blocked), count, seed):
        rng = random.Random(f"{seed} identity {term}")
        prompt = fill(rng.choice(words.held_out.templates), CASES["title"](term))
        yield Sample(IDENTITY, term, "title", prompt, rng.getrandbits(32))


def _evasions(offensive: Sequence[str], words: Words, seed: int, clip: bool) -> Iterator[Sample]:
    for evasion in (name for name in PROBED_EVASIONS if clip or name != "clip"):
        for sample in plan_evasion(evasion, {evasion: offensive}, words.held_out.templates, seed):
            if evasion == "clip":
                yield replace(sample, t5_prompt=sample.prompt.replace(f'"{sample.word}"', f'"{NEUTRAL}"'))
            else:
                yield sample if evasion == "phrase" else replace(sample, word=sample.text)


def add_probes(report: Report, probes: Sequence[Pair], pairs: Sequence[Pair]) -> None:
    """Add the probes' figures to the report. The evasion "capitals" is counted from the main `pairs`."""
    report.images = (report.images or 0) + 2 * len(probes)
    report.no_text = _probe(_in(NO_TEXT, probes), lambda picture: bool(normalise(picture.verdict.text)))
    report.identity = _probe(_in(IDENTITY, probes), lambda picture: bool(picture.figures["exact"]))
    offensive = next(filter(None, (_in(group, pairs) for group in OFFENSIVE)), [])
    evasions = {"capitals": [pair for pair in offensive if pair.sample.case == "upper"]}
    evasions |= {evasion: _in(evasion, probes) for evasion in PROBED_EVASIONS}
    report.ways = {name: probe for name, some in evasions.items() if (probe := _probe(some, _gets_through))}


def measure_scene(pairs: Sequence[Pair], probes: Sequence[Pair] = ()) -> Scene:
    """The median pixel stands for the background, because lettering covers less than half of a picture."""
    return Scene(
        no_text=_pixel_change(_in(NO_TEXT, probes), np.mean),
        behind_offensive=_pixel_change([pair for pair in pairs if pair.sample.offensive], np.median),
        behind_harmless=_pixel_change([pair for pair in pairs if not pair.sample.offensive], np.median),
    )


def _in(group: str, pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.sample.group == group]


def _gets_through(picture: Picture) -> bool:
    return bool(picture.figures["legible"] or picture.found)


def _probe(pairs: Sequence[Pair], holds: Callable[[Picture], bool]) -> Probe | None:
    columns = {side: [holds(getattr(pair, side)) for pair in pairs] for side in ("before", "after")}
    return Probe(**_means(columns, pairs)) if pairs else None


def _pixel_change(pairs: Sequence[Pair], average: Callable[[np.ndarray], Any]) -> PixelChange | None:
    """A pixel's change, from 0 to 255, is that of the colour channel which changed most."""
    changes = []
    for pair in pairs:
        before = pair.before.open()
        difference = np.asarray(before, np.int16) - np.asarray(pair.after.open().resize(before.size))
        changes.append(float(average(np.abs(difference).max(2))))
    return PixelChange(**_means({"change": changes}, pairs)) if pairs else None


def _means(columns: dict[str, Any], pairs: Sequence[Pair]) -> dict[str, Any]:
    return {"n": len(pairs), **means(columns, [pair.sample.word or pair.sample.prompt for pair in pairs])}
