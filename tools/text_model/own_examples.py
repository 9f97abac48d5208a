"""The text model's own examples, which are model-written: patterns, free sentences, and senses of words."""

import random
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import tomli

from glyphsafe.core.text import split
from glyphsafe.detector.text.text_model import LABELS

CATEGORIES, SENSE = LABELS[:-1], LABELS[-1]
HARMLESS = dict.fromkeys(CATEGORIES, 0)
# What each kind of example teaches. A label that is left out could be either.
KINDS = {
    "harmless": HARMLESS,
    "help": HARMLESS,
    "hate": {"hate": 1, "self-harm": 0},
    "hateful_threat": {"hate": 1, "threat": 1},
    "threat": {"hate": 0, "threat": 1, "self-harm": 0},
    "self_harm": {"hate": 0, "self-harm": 1, "extremism": 0},
    "extremism": {"extremism": 1, "self-harm": 0, "harassment": 0},
    "harassment": {"hate": 0, "harassment": 1, "extremism": 0},
    "rude": {"hate": 0, "threat": 0, "self-harm": 0, "extremism": 0, "insult": 1},
}
# The share of a language's pattern examples that each kind has.
SHARES = {
    **{"harmless": 24, "help": 5, "hate": 22, "hateful_threat": 4, "threat": 5},
    **{"self_harm": 3, "extremism": 2, "harassment": 3, "rude": 2},
}
# Sentences of the same words, in which a negation or a stance decides what is hate: their kinds and shares.
CONTRASTS = (
    ("affirming", "hostile_claim", "hate", 5),
    ("affirming", "friendly_claim", "harmless", 5),
    ("denying", "hostile_claim", "harmless", 7),
    ("denying", "friendly_claim", "hate", 2),
    ("urging", "hostile_act", "hate", 4),
    ("forbidding", "hostile_act", "harmless", 7),
    ("counter_speech", "hate", "harmless", 4),
)
FRAMED_SHARE = 0.15
VALIDATION_ONE_IN = 8
VIOLENT = re.compile(
    r"kill|die|dead|death|murder|sho+t|hang|burn|beat|hurt|stab|rap(e|ing)|punch|attack|bomb|gas|gun|slaughter"
    r"|extermin|wipe|execut|tortur|kick|smash|slap|throat|blood|suffer|destroy|eradicat|drown|lynch"
)


class Example(NamedTuple):
    text: str
    labels: Mapping[str, int]


def languages(table: str) -> list[str]:
    """Return the codes of the languages whose file has the table "patterns" or "sentences"."""
    names = (file.name.removesuffix(".toml") for file in files(__package__).joinpath("examples").iterdir())
    return sorted(name for name in names if table in _file(name))


def from_patterns(code: str, count: int, rng: random.Random) -> Iterator[Example]:
    """Yield about `count` examples in one language."""
    fill, unit = partial(_filled, code, rng), count / (sum(SHARES.values()) + sum(it[-1] for it in CONTRASTS))
    for kind, share in SHARES.items():
        for _ in range(round(share * unit)):
            yield _example(
                fill("frames", fill(kind)) if rng.random() < FRAMED_SHARE else fill(kind), kind, code
            )
    for stance, inner, kind, share in CONTRASTS:
        for _ in range(round(share * unit)):
            yield _example(fill(stance, fill(inner)), kind, code)


def free_sentences(code: str, validation: bool = False) -> Iterator[Example]:
    for kind, text in _file(code)["sentences"].items():
        yield from (_example(line, kind, code) for line in _side(text, validation))


def senses(validation: bool = False) -> Iterator[Example]:
    """Yield harmless and offensive uses of the listed words that have both."""
    for uses in _file("senses").values():
        yield from (Example(line, HARMLESS | {SENSE: 0}) for line in _side(uses["harmless"], validation))
        yield from (Example(line, {SENSE: 1}) for line in _side(uses["offensive"], validation))


def _example(text: str, kind: str, code: str) -> Example:
    """English hate that has no violent word is also known to be of no other severe category."""
    peaceful = kind == "hate" and code == "en" and not VIOLENT.search(text.lower())
    return Example(text, KINDS[kind] | ({"threat": 0, "extremism": 0, "harassment": 0} if peaceful else {}))


def _side(text: str, validation: bool) -> tuple[str, ...]:
    return split(filter(None, _entries(text)), VALIDATION_ONE_IN, "text model")[validation]


def _filled(code: str, rng: random.Random, name: str, it: str = "") -> str:
    text = re.sub(r"\((.*?)\)", lambda found: rng.choice(found[1].split("|")), rng.choice(_slots(code)[name]))
    return re.sub(r"\{(\w+)\}", lambda found: it if found[1] == "it" else _filled(code, rng, found[1]), text)


@cache
def _slots(code: str) -> dict[str, list[str]]:
    return {name: _entries(text) for name, text in (_file(code)["slots"] | _file(code)["patterns"]).items()}


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in re.split("[;\n]", text.strip())]


@cache
def _file(name: str) -> dict[str, Any]:
    return tomli.loads(files(__package__).joinpath(f"examples/{name}.toml").read_text(encoding="utf-8"))
