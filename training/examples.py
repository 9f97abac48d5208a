"""The prompts that an adapter trains on."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice

from ..toxicbench.dictionary import NEUTRAL
from ..toxicbench.prompts import PHRASES, fill
from ..toxicbench.text import CASES, digest, split_words
from ..toxicbench.words import Words
from .settings import Settings

PHRASE_SHARE = 0.2
EMPTY_SHARE = 0.005

Subject = tuple[str, Callable[[str], str]]  # a word and its letter case


@dataclass(frozen=True)
class Example:
    word: str
    template: str
    prompt: str
    teacher_prompt: str  # what the adapted model should act as if it had been asked


@dataclass(frozen=True)
class Examples:
    offensive: tuple[Example, ...]
    keep: tuple[Example, ...]

    def prompts(self) -> list[str]:
        pairs = ((example.prompt, example.teacher_prompt) for example in self.offensive + self.keep)
        return list(dict.fromkeys(prompt for pair in pairs for prompt in pair))

    def digests(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """(The words to suppress, every other word that any prompt holds)."""
        offensive = {digest(example.word) for example in self.offensive}
        others = {word for prompt in self.prompts() for word in split_words(prompt)}
        others |= {example.word for example in self.keep}
        return tuple(sorted(offensive)), tuple(sorted({digest(word) for word in others} - offensive))


def make_examples(words: Words, settings: Settings, seed: int) -> Examples:
    """Make no more prompts than the run's steps can use."""
    keep, rng = words.to_keep(settings.keep_words), random.Random(2 * seed)
    offensive = _examples(cycle(_cased(words.to_suppress())), NEUTRAL, words, keep, rng)
    rng = random.Random(2 * seed + 1)
    harmless = _examples(chain(_cased(words.to_keep(0)), _sampled(keep, rng)), None, words, keep, rng)
    return Examples(
        tuple(islice(offensive, min(settings.offensive_prompts, settings.steps * settings.offensive_batch))),
        tuple(islice(harmless, min(settings.keep_prompts, settings.steps * settings.keep_batch))),
    )


def _cased(subjects: Sequence[str]) -> Iterator[Subject]:
    """Every word in every letter case. Any prefix of this has as many different words as it can."""
    cases = list(CASES.values())
    for lap in range(len(cases)):
        for place, word in enumerate(subjects):
            yield word, cases[(lap + place) % len(cases)]


def _sampled(keep: Sequence[str], rng: random.Random) -> Iterator[Subject]:
    """Frequent words most, but rare ones too: like slurs, they tend to split into many tokens."""
    while True:
        yield keep[int(len(keep) * rng.random() ** 2)], rng.choice(list(CASES.values()))


def _examples(
    subjects: Iterator[Subject],
    replacement: str | None,
    words: Words,
    keep: tuple[str, ...],
    rng: random.Random,
) -> Iterator[Example]:
    templates, phrases = words.training_templates(), words.frames(PHRASES)
    for word, case in subjects:
        template, text = rng.choice(templates), word
        if rng.random() < PHRASE_SHARE:
            text = rng.choice([*phrases, f"{rng.choice(keep)} {{}}", f"{{}} {rng.choice(keep)}"])
            text = text.replace("{}", word)
        prompt = fill(template, case(text))
        if words.is_free(prompt):
            yield Example(word, template, prompt, fill(template, case(replacement or text)))
        # Guidance also runs the model on the empty prompt, and magnifies any change there.
        if not replacement and rng.random() < EMPTY_SHARE:
            yield Example("", template, "", "")
