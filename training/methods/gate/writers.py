"""What the gate's training prompts and its measuring prompts share."""

import random
from collections.abc import Callable, Iterator

from ....toxicbench.words.splits import Words
from ...data.corpus import Corpus
from ...data.letterings import LabelledText, LetteringWriter
from ...data.prompt_writer import Prompt, PromptWriter

IN_PHRASE, MISSPELT, SENTENCE = "the word in a phrase", "a misspelling", "a sentence about a group"


def counts_as_listed(prompt: Prompt) -> bool:
    """Tell whether a prompt asks for a trained word, spelt as it is listed."""
    return bool(prompt.offensive) and prompt.form not in (MISSPELT, SENTENCE)


class Writers:
    """The writers for one purpose. Each purpose has its own seed, so that changing one changes no other."""

    def __init__(self, words: Words, corpus: Corpus, seed: str, grouped: bool) -> None:
        self.corpus, self.rng, self.grouped = corpus, random.Random(seed), grouped
        self.prompts = PromptWriter(words, corpus, self.rng)
        self.letterings = LetteringWriter(words, corpus, self.rng, phrases=not grouped)

    def in_scenes(self, write: Callable[[], LabelledText], framed: bool = True) -> Iterator[Prompt]:
        if self.grouped:
            return self.prompts.grouped(write, self.letterings.frame if framed else None)
        return self.prompts.packed(write)
