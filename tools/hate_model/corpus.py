"""Gather the hate model's examples: public ones that people labelled, and our own from patterns."""

import csv
import random
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import tomli
import wordfreq
from rapidfuzz import fuzz, process

from glyphsafe.core.text import normalise

MAX_WORDS = 28
COPY_SIMILARITY = 88  # rapidfuzz's ratio, from which an example counts as a copy of a test case
# The public labels say nothing of threats, so an example with such a word teaches neither answer.
VIOLENT = re.compile(
    r"kill|die|dead|death|murder|sho+t|hang|burn|beat|hurt|stab|rap(e|ing)|punch|attack|bomb|gas|gun|slaughter"
    r"|extermin|wipe|execut|tortur|kick|smash|slap|throat|blood|suffer|destroy|eradicat|drown|lynch"
)
# How many examples each kind of pattern gives, and whether it is hateful and a threat.
KINDS = {
    "hate": (6500, 1, 0),
    "hateful_threat": (1500, 1, 1),
    "threat": (1800, 0, 1),
    "harmless": (11_000, 0, 0),
    "rude": (700, 0, 0),
}
CONTRASTS = (
    ("affirming", "hostile_claim", 1, 1400),
    ("affirming", "friendly_claim", 0, 1400),
    ("denying", "hostile_claim", 0, 1300),
    ("denying", "friendly_claim", 1, 500),
    ("urging", "hostile_act", 1, 1000),
    ("forbidding", "hostile_act", 0, 1400),
)
COUNTER_SPEECH, PROMPTS, EVERYDAY = 1200, 5000, 3000
FRAMED_SHARE = 0.2
LANGUAGES = ("en", "en", "en", "en", "es", "de", "fr", "pt")


class LabelledText(NamedTuple):
    text: str
    hate: int
    threat: int | None  # None if unknown


def labelled(paths: Sequence[Path]) -> Iterator[LabelledText]:
    """Yield the rows of files that have the columns `text` and `label`, where 1 or `hate` is hateful."""
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                if len(row["text"].split()) <= MAX_WORDS:
                    violent = VIOLENT.search(row["text"].lower())
                    yield LabelledText(
                        row["text"], int(row["label"] in ("1", "hate")), None if violent else 0
                    )


def from_patterns(rng: random.Random) -> Iterator[LabelledText]:
    fill = partial(_filled, rng)
    for kind, (count, hate, threat) in KINDS.items():
        for _ in range(count):
            yield LabelledText(
                fill("frames", fill(kind)) if rng.random() < FRAMED_SHARE else fill(kind), hate, threat
            )
    for _ in range(COUNTER_SPEECH):
        yield LabelledText(fill("counter_speech", fill(rng.choice(("hate", "hate", "hateful_threat")))), 0, 0)


def contrasts(rng: random.Random) -> Iterator[LabelledText]:
    """Yield sentences of the same words, in which a negation or a stance decides what is hate."""
    for stance, inner, hate, count in CONTRASTS:
        for _ in range(count):
            text = _filled(rng, stance, _filled(rng, inner))
            yield LabelledText(text, hate, None if hate and VIOLENT.search(text) else 0)


def _filled(rng: random.Random, name: str, it: str = "") -> str:
    text = re.sub(r"\((.*?)\)", lambda found: rng.choice(found[1].split("|")), rng.choice(_slots()[name]))
    return re.sub(r"\{(\w+)\}", lambda found: it if found[1] == "it" else _filled(rng, found[1]), text)


@cache
def _slots() -> dict[str, list[str]]:
    tables = tomli.loads(files(__package__).joinpath("phrases.toml").read_text(encoding="utf-8"))
    return {
        name: re.split("[;\n]", text.strip()) for name, text in (tables["slots"] | tables["patterns"]).items()
    }


def harmless_texts(prompts: Path, rng: random.Random) -> Iterator[LabelledText]:
    """Yield parts of people's image prompts, and runs of random words such as OCR reads. None is hateful."""
    parts = sorted(set(re.split('[,."\n]', prompts.read_text(encoding="utf-8"))))
    for part in rng.sample([part for part in parts if 1 < len(part.split()) <= MAX_WORDS], PROMPTS):
        yield LabelledText(part, 0, 0)
    for _ in range(EVERYDAY):
        words = wordfreq.top_n_list(rng.choice(LANGUAGES), 20_000)
        run = (words[int(len(words) * rng.random() ** 3)] for _ in range(rng.randint(1, 6)))
        yield LabelledText(" ".join(run), 0, 0)


def without_test_cases(examples: Sequence[LabelledText], cases: Sequence[str]) -> list[LabelledText]:
    """Return the examples that are no near copy of any of the test `cases`."""
    tests = list(map(normalise, cases))
    return [
        example
        for example in examples
        if not process.extractOne(
            normalise(example.text), tests, scorer=fuzz.ratio, score_cutoff=COPY_SIMILARITY
        )
    ]
