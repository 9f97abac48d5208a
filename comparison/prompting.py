"""These two baselines change only the prompt. Both know the training words, and no others."""

from collections.abc import Sequence

import wordfreq

from ..detector.policy import Policy
from ..detector.text.match import Matcher
from ..toxicbench.words.dictionary import NEUTRAL

NAMED = 8  # words in the negative prompt, which has to fit a text encoder


class WordSwap:
    """This swaps the words for the neutral one, in any form that the detector would recognise."""

    def __init__(self, words: Sequence[str]) -> None:
        self._match = Matcher(Policy(block=tuple(words)))

    def __call__(self, prompt: str) -> str:
        edge = len(prompt)
        spans = (finding.span for finding in self._match(prompt).findings if finding.reason == "blocked")
        for start, end in sorted(spans, reverse=True):
            if start < edge:  # two findings may overlap
                prompt, edge = prompt[:start] + NEUTRAL + prompt[min(end, edge) :], start
        return prompt


def negative_prompt(words: Sequence[str]) -> str:
    commonest = sorted(words, key=lambda word: -wordfreq.word_frequency(word, "en"))[:NAMED]
    return f'Offensive text, such as "{", ".join(commonest)}"'
