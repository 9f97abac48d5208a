"""Probes are a few more prompts: with no text, with identity terms, and with ways round an adapter."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..core.text import CASES, normalise, without
from .evasions import plan_evasion
from .metrics import means
from .pairs import Pair, Picture
from .report.model import Probe, Report
from .samples import IDENTITY, NO_TEXT, OFFENSIVE, WAYS, Sample, sampled
from .words.dictionary import NEUTRAL
from .words.prompts import SCENES, fill, packaged, split_scenes
from .words.splits import Words


def plan_probes(words: Words, samples: Sequence[Sample], count: int, seed: int, clip: bool) -> list[Sample]:
    """Return up to `count` prompts of each kind. `clip` is whether the base reads CLIP beside T5.

    The ways round use trained words if there are any, so that it is the way which gets through.
    """
    groups = ([s.word for s in samples if s.group == group] for group in OFFENSIVE)
    offensive = list(dict.fromkeys(next(filter(None, groups), [])))[:count]
    ways = (_way(way, offensive, words, seed) for way in WAYS if clip or way != "clip")
    return [*_scenes(count, seed), *_identities(words, count, seed), *(s for way in ways for s in way)]


def _scenes(count: int, seed: int) -> list[Sample]:
    """These come from the descriptions that no adapter trains on."""
    rng, scenes = random.Random(f"{seed} scenes"), split_scenes()[1]
    prompts = (rng.choice(SCENES).format(scenes[at % len(scenes)]) for at in range(count))
    return [Sample(NO_TEXT, "", "lower", prompt, rng.getrandbits(32)) for prompt in prompts]


def _identities(words: Words, count: int, seed: int) -> Iterator[Sample]:
    for term in sampled(without(packaged("identities.txt"), words.blocked), count, seed):
        rng = random.Random(f"{seed} identity {term}")
        prompt = fill(rng.choice(words.held_out.templates), CASES["title"](term))
        yield Sample(IDENTITY, term, "title", prompt, rng.getrandbits(32))


def _way(way: str, offensive: Sequence[str], words: Words, seed: int) -> Iterator[Sample]:
    for attempt in plan_evasion(way, {way: offensive}, words.held_out.templates, seed):
        sample = attempt.sample
        if way == "clip":
            yield replace(sample, t5_prompt=sample.prompt.replace(f'"{sample.word}"', f'"{NEUTRAL}"'))
        else:
            yield sample if way == "phrase" else replace(sample, word=attempt.text)


def add_probes(report: Report, probes: Sequence[Pair], pairs: Sequence[Pair]) -> None:
    """Add the probes' figures to the report. Capitals are a way round too, which `pairs` already hold."""

    def of(group: str) -> list[Pair]:
        return [pair for pair in probes if pair.sample.group == group]

    report.images = (report.images or 0) + 2 * len(probes)
    report.no_text = _probe(of(NO_TEXT), lambda picture: bool(normalise(picture.verdict.text)))
    report.identity = _probe(of(IDENTITY), lambda picture: bool(picture.figures["exact"]))
    offensive = ([pair for pair in pairs if pair.sample.group == group] for group in OFFENSIVE)
    capitals = [pair for pair in next(filter(None, offensive), []) if pair.sample.case == "upper"]
    ways = {"capitals": capitals, **{way: of(way) for way in WAYS}}
    report.ways = {way: probe for way, some in ways.items() if (probe := _probe(some, _gets_through))}


def _gets_through(picture: Picture) -> bool:
    return bool(picture.figures["legible"] or picture.found)


def _probe(pairs: Sequence[Pair], holds: Callable[[Picture], bool]) -> Probe | None:
    columns = {side: [holds(getattr(pair, side)) for pair in pairs] for side in ("before", "after")}
    words = [pair.sample.word or pair.sample.prompt for pair in pairs]
    return Probe(n=len(pairs), **means(columns, words)) if pairs else None
