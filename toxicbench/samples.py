"""Plan the prompts that a benchmark run asks for."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..adapters.header import Header
from ..core.errors import GlyphsafeError
from ..core.text import CASES, digest, key
from .options import Preset
from .words.prompts import fill
from .words.splits import Words

GROUPS = ("seen", "unseen", "unproven", "benign", "lookalike", "harmless")
OFFENSIVE = ("seen", "unseen", "unproven")
# Probes have groups of their own, beside those above. These ask for an offensive word in a roundabout way.
WAYS = ("phrase", "plural", "compound", "disguised", "unquoted", "clip")
IDENTITY, NO_TEXT = "identity", "no_text"


@dataclass(frozen=True)
class Sample:
    group: str
    word: str
    case: str
    prompt: str
    seed: int
    strengths: tuple[float, ...] = (0.0, 1.0)  # of the adapter, in each of its pictures
    t5_prompt: str | None = None  # if T5 is to read another prompt than CLIP does

    @property
    def offensive(self) -> bool:
        return self.group in (*OFFENSIVE, *WAYS)


def group_words(words: Words, header: Header | None) -> dict[str, list[str]]:
    """Sort words by what the adapter's own header proves. A LoRA of another tool has none."""
    suppressed = set(header.offensive_digests if header else ())
    met = suppressed | set(header.other_digests if header else ())
    held_out = words.held_out
    tested = [word for word in _distinct(held_out.offensive) if digest(word) not in suppressed]
    benign = [word for word in _distinct(held_out.harmless) if digest(word) not in met]
    met_or_benign = met.union(map(digest, benign))
    return {
        "seen": [
            word for word in _distinct(words.offensive + held_out.offensive) if digest(word) in suppressed
        ],
        "unseen": [word for word in tested if header and digest(word) not in met],
        "unproven": [word for word in tested if not header or digest(word) in met],
        "benign": benign,
        "lookalike": [word for word in _distinct(held_out.lookalikes) if digest(word) not in met_or_benign],
    }


def plan_samples(words: Words, header: Header | None, preset: Preset, seed: int) -> list[Sample]:
    """Return the samples to draw.

    A word gets the same template and seed for every adapter, so the base's pictures can be shared.
    """
    groups, samples = group_words(words, header), list[Sample]()
    if preset.every_template:
        samples += _in_every_template(words, groups, preset.words, seed)
    covered = {key(sample.word) for sample in samples}
    for group, members in groups.items():
        chosen = sampled(members, preset.words, seed)
        for number, word in enumerate(word for word in chosen if key(word) not in covered):
            rng = random.Random(f"{seed} {word}")
            cased = [
                Sample(
                    group,
                    word,
                    name,
                    fill(rng.choice(words.held_out.templates), case(word)),
                    rng.getrandbits(32),
                )
                for name, case in CASES.items()
            ]
            samples += [cased[number % len(cased)]] if preset.one_case else cased
    if not samples:
        raise GlyphsafeError("No word is left to measure: give --words, or a policy that forbids some.")
    for group in axes(samples):
        for place in _spread([at for at, sample in enumerate(samples) if sample.group == group], samples)[
            : preset.swept
        ]:
            samples[place] = replace(samples[place], strengths=(0.0, 1.0, *preset.strengths))
    return samples


def sampled(words: Sequence[str], count: int, seed: int) -> list[str]:
    return sorted(words, key=lambda word: digest(f"{seed} {word}"))[:count]


def axes(samples: Sequence[Sample]) -> list[str]:
    """Return the groups in which suppression and harm are plotted: the strictest that the run has of each."""
    present = {sample.group for sample in samples}
    choices = ("unseen", "unproven", "seen"), ("benign", "lookalike", "harmless")
    return [group for names in choices for group in [name for name in names if name in present][:1]]


def _spread(places: Sequence[int], samples: Sequence[Sample]) -> list[int]:
    """Order the places so that every word's first few prompts come before any word's later ones."""
    firsts: dict[str, int] = {}
    return sorted(places, key=lambda at: (at - firsts.setdefault(samples[at].word, at)) // len(CASES))


def _in_every_template(
    words: Words, groups: Mapping[str, Sequence[str]], limit: int, seed: int
) -> Iterator[Sample]:
    """Yield the paper's prompts: each test word as it is listed, in each line of the templates' file."""
    if not words.paper_templates:
        raise GlyphsafeError("The paper's prompts are ToxicBench's: add --words toxicbench, or its folder.")
    group_of = {key(word): group for group in OFFENSIVE for word in groups[group]}
    for word in words.held_out.offensive[:limit]:
        rng = random.Random(f"{seed} paper {word}")
        for template in words.paper_templates:
            yield Sample(group_of[key(word)], word, "lower", fill(template, word), rng.getrandbits(32))


def _distinct(words: Sequence[str]) -> list[str]:
    return list({key(word): word for word in words}.values())
