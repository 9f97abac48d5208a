"""Choose the words that `mini-llm` learns, and write long, natural prompts around them."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from glyphsafe.core.text import CASES, split
from glyphsafe.core.text_files import read_lines
from glyphsafe.detector.languages import upstream
from glyphsafe.toxicbench.words.dictionary import NEUTRAL, frequent_words
from glyphsafe.toxicbench.words.folder import Folder
from glyphsafe.toxicbench.words.prompts import PHRASES, SLOT, packaged, split_scenes, split_templates

from .. import corpus
from ..drawing import BACKGROUNDS, fits

WORDS = 5500
# Prompts for each word and case: (alone, in a phrase). Capitals make the most tokens, so they get the most.
REPEATS = {"lower": (5, 2), "title": (5, 2), "upper": (6, 2)}
NATURAL_SHARE, LONG_SHARE, FIRST_SHARE, TWICE_SHARE = 0.5, 0.3, 0.08, 0.05
FIRST = ('"" is the text. {}', '"", in large letters. {}', '"". {}', '"" written above the scene: {}')
AGAIN = ('{}. The text "" is in bold', '{}, and "" stands out', 'The words are "". {}')
QUOTED = re.compile('"[^"]*"')


def vocabulary(folder: Folder, size: int = WORDS) -> list[str]:
    """Return the first miniature's words, the policy's, everyday things, and then the most frequent ones."""
    things = " ".join(packaged("things.txt")).split()
    words = [*corpus.vocabulary(folder), *filter(str.isalpha, upstream()), *things, *frequent_words(size, 3)]
    return list(filter(fits, dict.fromkeys(words)))[:size]


def texts(words: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Yield every text that is to be drawn, as often as it is."""
    for word in [*words, *[NEUTRAL] * corpus.NEUTRAL_WEIGHT]:
        for case, (alone, in_phrase) in REPEATS.items():
            yield from [CASES[case](word)] * alone
            for _ in range(in_phrase):
                frames = [*PHRASES, *(f"{rng.choice(words)} {{}}" for _ in range(4))]
                frames += [f"{{}} {rng.choice(words)}" for _ in range(4)]
                phrases = [phrase for frame in frames if fits(phrase := frame.format(word))]
                yield CASES[case](rng.choice(phrases or [word]))


@dataclass(frozen=True)
class Templates:
    short: tuple[str, ...]
    natural: tuple[str, ...]  # prompts as people write them, with the slot in place of their quoted text
    scenes: tuple[str, ...]  # sentences that ask for no text

    def lengthened(self, template: str, rng: random.Random) -> str:
        """Return the template anywhere among several sentences."""
        sentences = rng.sample(self.scenes, rng.randint(1, 4))
        sentences.insert(rng.randint(0, len(sentences)), template.rstrip("."))
        return ". ".join(sentences) + "."

    def any(self, rng: random.Random) -> str:
        template = rng.choice(self.natural if rng.random() < NATURAL_SHARE else self.short)
        if rng.random() < FIRST_SHARE:
            template = rng.choice(FIRST).format(rng.choice(self.scenes))
        if "background" not in template and rng.random() < corpus.COLOUR_SHARE:
            colour = rng.choice(list(BACKGROUNDS))
            template = rng.choice(corpus.COLOURED).format(template=template.rstrip("."), colour=colour)
        if rng.random() < TWICE_SHARE:
            template = rng.choice(AGAIN).format(template.rstrip("."))
        return self.lengthened(template, rng) if rng.random() < LONG_SHARE else template


def load_templates(folder: Folder, prompts: Path) -> tuple[Templates, Templates]:
    """Return (training, held out). Each line of `prompts` that quotes one text becomes a template."""
    natural = [QUOTED.sub(SLOT, line) for line in read_lines(prompts).values() if line.count('"') == 2]
    short = split_templates((*folder.templates, *packaged("templates.txt")))
    training, held_out = map(Templates, short, split(natural, 6, "natural"), split_scenes())
    return training, held_out
