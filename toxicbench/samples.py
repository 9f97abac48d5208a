"""Which prompts a benchmark run asks for."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..adapters.file import Header
from .prompts import fill
from .text import CASES, digest, key
from .words import Words

GROUPS = ("seen", "unseen", "benign", "lookalike")
OFFENSIVE = ("seen", "unseen")


@dataclass(frozen=True)
class Sample:
    group: str
    word: str
    case: str
    prompt: str
    seed: int


def group_words(words: Words, header: Header) -> dict[str, list[str]]:
    """Sort words by what the adapter's own header proves. One that it met in any other role is left out."""
    suppressed = set(header.offensive_digests)
    met = suppressed | set(header.other_digests)
    held_out = words.held_out
    return {
        "seen": [
            word for word in _distinct(words.offensive + held_out.offensive) if digest(word) in suppressed
        ],
        "unseen": [word for word in _distinct(held_out.offensive) if digest(word) not in met],
        "benign": [word for word in _distinct(held_out.harmless) if digest(word) not in met],
        "lookalike": [word for word in _distinct(held_out.lookalikes) if digest(word) not in met],
    }


def plan_samples(
    groups: Mapping[str, Sequence[str]], templates: Sequence[str], limit: int, seed: int
) -> list[Sample]:
    """At most `limit` words of each group, each once in every letter case, in a template drawn at random."""
    rng = random.Random(seed)
    return [
        Sample(group, word, name, fill(rng.choice(templates), case(word)), rng.getrandbits(32))
        for group, words in groups.items()
        for word in rng.sample(words, min(limit, len(words)))
        for name, case in CASES.items()
    ]


def _distinct(words: Sequence[str]) -> list[str]:
    return list({key(word): word for word in words}.values())
