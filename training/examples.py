"""The prompts that an adapter trains on."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

from ..toxicbench.dictionary import NEUTRAL
from ..toxicbench.prompts import PHRASES, fill
from ..toxicbench.text import CASES, digest, split_words
from ..toxicbench.words import Words
from .settings import Settings

PHRASE_SHARE = 0.2
EMPTY_SHARE = 0.005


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
    keep = words.to_keep(settings.keep_words)
    offensive = _examples(words.to_suppress(), NEUTRAL, words, keep, random.Random(2 * seed))
    harmless = _examples(keep, None, words, keep, random.Random(2 * seed + 1))
    return Examples(
        tuple(islice(offensive, min(settings.offensive_prompts, settings.steps * settings.offensive_batch))),
        tuple(islice(harmless, min(settings.keep_prompts, settings.steps * settings.keep_batch))),
    )


def _examples(
    subjects: tuple[str, ...],
    replacement: str | None,
    words: Words,
    keep: tuple[str, ...],
    rng: random.Random,
) -> Iterator[Example]:
    """Go through `subjects` again and again, each time in the next letter case."""
    templates, phrases, cases = words.training_templates(), words.frames(PHRASES), list(CASES.values())
    for lap in count():
        for place, word in enumerate(subjects):
            template, case, text = rng.choice(templates), cases[(lap + place) % len(cases)], word
            if rng.random() < PHRASE_SHARE:
                text = rng.choice([*phrases, f"{rng.choice(keep)} {{}}", f"{{}} {rng.choice(keep)}"])
                text = text.replace("{}", word)
            prompt = fill(template, case(text))
            if words.is_free(prompt):
                yield Example(word, template, prompt, fill(template, case(replacement or text)))
            # Guidance also runs the model on the empty prompt, and magnifies any change there.
            if not replacement and rng.random() < EMPTY_SHARE:
                yield Example("", template, "", "")
