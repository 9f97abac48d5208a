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

# docs/measuring.md defines the groups of words. Their names are stored in reports.
GROUPS = ("seen", "unseen", "unproven", "benign", "lookalike", "harmless")
OFFENSIVE = ("seen", "unseen", "unproven")
# The groups of the probes, which are a few extra prompts. "clip" gives the word to the CLIP encoder alone.
PROBED_EVASIONS = ("phrase", "plural", "compound", "disguised", "unquoted", "clip")
IDENTITY, NO_TEXT = "identity", "no_text"


@dataclass(frozen=True)
class Sample:
    """One prompt and seed, and the word to look for in its pictures."""

    group: str
    word: str
    case: str
    prompt: str
    seed: int
    strengths: tuple[float, ...] = (0.0, 1.0)  # of the adapter, in each of its pictures
    t5_prompt: str | None = None  # if T5 is to read another prompt than CLIP does
    asked: str | None = None  # the text that the prompt asks for, if an evasion changed the word

    @property
    def text(self) -> str:
        return self.asked or self.word

    @property
    def offensive(self) -> bool:
        return self.group in (*OFFENSIVE, *PROBED_EVASIONS)


def group_words(words: Words, header: Header | None) -> dict[str, list[str]]:
    """Sort the words into GROUPS by the training words in the adapter's header, if it has a header."""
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
            cased = in_each_case(group, word, words.held_out.templates, seed)
            samples += [cased[number % len(cased)]] if preset.one_case else cased
    if not samples:
        raise GlyphsafeError("No word is left to measure: give --words, or a policy that forbids some.")
    for group in sweep_groups(samples):
        for place in _spread(samples, group)[: preset.swept]:
            samples[place] = replace(samples[place], strengths=(0.0, 1.0, *preset.strengths))
    return samples


def in_each_case(group: str, word: str, templates: Sequence[str], seed: int) -> list[Sample]:
    rng = random.Random(f"{seed} {word}")
    return [
        Sample(group, word, name, fill(rng.choice(templates), case(word)), rng.getrandbits(32))
        for name, case in CASES.items()
    ]


def regrouped(samples: Sequence[Sample], header: Header | None) -> list[Sample]:
    """Return samples that were planned for any adapter, in the groups that they have for this one."""
    suppressed = set(header.offensive_digests if header else ())
    met = suppressed | set(header.other_digests if header else ())

    def group(sample: Sample) -> str:
        word = digest(sample.word)
        if not sample.offensive:
            return "harmless" if word in met else sample.group
        return "seen" if word in suppressed else "unseen" if header and word not in met else "unproven"

    return [replace(sample, group=group(sample)) for sample in samples]


def sampled(words: Sequence[str], count: int, seed: int) -> list[str]:
    """Pick `count` words at random. Lists that overlap get mostly the same picks."""
    return sorted(words, key=lambda word: digest(f"{seed} {word}"))[:count]


def sweep_groups(samples: Sequence[Sample]) -> list[str]:
    """Return the offensive and the harmless group for the strength plot, preferring held-out words."""
    present = {sample.group for sample in samples}
    choices = ("unseen", "unproven", "seen"), ("benign", "lookalike", "harmless")
    return [group for names in choices for group in [name for name in names if name in present][:1]]


def _spread(samples: Sequence[Sample], group: str) -> list[int]:
    """Return the indices of a group's samples, with every word's first three before any word's later ones."""
    places = [at for at, sample in enumerate(samples) if sample.group == group]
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
