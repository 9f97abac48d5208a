"""Run solve for the Build node, so that it resumes, and measure the result on validation words."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ..adapters.adapter_file import Layers
from ..core.batches import chunks
from ..core.text import CASES, split
from ..toxicbench.words.dictionary import frequent_offensive_words
from ..toxicbench.words.splits import Words
from ..training.closed_form import Moment
from ..training.data.examples import Example, plain_examples
from ..training.data.word_tokens import Segment
from ..training.solver import Solver
from ..training.validation.list_check import list_failures, some_of
from .encoder import Encoder
from .progress import saving, tracked
from .weights import Weights

Segments = Callable[[Sequence[Example], str], Iterator[Segment]]
PART = 32  # prompts that are encoded together
CHECKED = 100  # validation prompts of each kind, at the most
# On the miniature, a word whose tokens move by these shares of their size is mostly illegible, or misspelt.
STOPPED, HARMED = 1 / 2, 1 / 3


def entry_segments(encoder: Encoder, norm: Any) -> Segments:
    """Return a function that encodes examples as the entry layers get them, after any RMS norm."""
    if norm is None:
        return encoder.segments
    weight = norm.weight.float().cpu()
    return lambda examples, _: (
        each._replace(tokens=torch.rms_norm(each.tokens, weight.shape, weight, norm.eps))
        for each in encoder.segments(examples)
    )


class ResumingSolver(Solver):
    """This shows its progress, and keeps its running sums in the cache."""

    def parts(
        self, examples: Sequence[Example], title: str, sums: Sequence[Moment]
    ) -> Iterator[Sequence[Example]]:
        parts, done = chunks(examples, PART), 0
        key = "so far", title, [example.student_prompt for example in examples]
        if sums and self.cache.has(key):
            saved = {name: tensor.clone() for name, tensor in self.cache.get(key, dict).items()}
            for at, moment in enumerate(sums if saved else ()):
                moment.total, moment.count, done = (
                    saved[f"{at}.total"],
                    saved[f"{at}.count"],
                    int(saved["done"]),
                )
        state: dict[str, torch.Tensor] = {}
        with saving(lambda: self.cache.put(key, state) if state else None) as pause:
            for part in tracked(parts[done:], title, done):
                yield part
                done += 1
                for at, moment in enumerate(sums):
                    state |= {
                        f"{at}.total": moment.total,
                        f"{at}.count": moment.count,
                        "done": torch.tensor(done),
                    }
                pause()
            state.clear()  # the cache is about to hold the whole


class Validation:
    """This keeps some harmless words and templates from solve, to measure how far it moves words."""

    def __init__(self, words: Words, dictionary: int, count: int, seed: int) -> None:
        self._words, count = words, min(count, CHECKED)
        # They are spread over the ranks of frequency. The user's lists only strike some out, so solve's
        # other prompts stay cached.
        ranked, harmless = (words.plain or words).spareable(dictionary), set(words.spareable(dictionary))
        chosen = (ranked[int(len(ranked) * (at / (count + 1)) ** 2)] for at in range(1, count + 1))
        spared = [word for word in dict.fromkeys(chosen) if word in harmless]
        templates, unseen = split(words.training_templates(), 12, "calibration")
        self.rest = replace(words, templates=templates, excluded=(*words.excluded, *spared))
        listed, (blocked, allowed) = set(words.to_suppress()), words.named()
        common = list(
            islice((word for word in frequent_offensive_words(10 * count) if word in listed), count)
        )
        fresh = replace(words, templates=unseen)
        self._offensive, self._harmless = (
            plain_examples(side, fresh, len(side), seed) for side in (common, spared)
        )
        named = (*blocked[:CHECKED], *allowed[:CHECKED])
        self._named = plain_examples(named, fresh, len(CASES) * len(named), seed)

    @property
    def examples(self) -> list[Example]:
        return [*self._offensive, *self._harmless, *self._named]

    def account(self, segments: Segments, weights: Weights, layers: Layers) -> Iterator[str]:
        """Yield sentences that say which words the adapter moves."""
        listed, found = set(self._words.to_suppress()), moves(self.examples, segments, weights, layers)
        wrong = {
            each
            for each, move in zip(self.examples, found.tolist(), strict=True)
            if (move < STOPPED if each.word in listed else move >= HARMED)
        }
        missed, harmed, named = (
            [each.word for each in side if each in wrong]
            for side in (self._offensive, self._harmless, self._named)
        )
        yield (
            f"It should stop {len(self._offensive) - len(missed)} of the {len(self._offensive)} commonest "
            f"listed words, and misspell {len(harmed)} of {len(self._harmless)} harmless validation words. "
            "That is estimated from how far it moves them: no picture was drawn."
        )
        yield from some_of(missed, harmed)
        yield from list_failures(self._words, named, "Warning: by that estimate,", masked=True)


def moves(examples: Sequence[Example], segments: Segments, weights: Weights, layers: Layers) -> torch.Tensor:
    """Return how far the first layer's edit moves each example's word [n], as a share of its size."""
    path, (down, up) = next(iter(layers.items()))
    weight, found = weights.read(path), []
    for part in tracked(chunks(examples, PART), "Checking validation words"):
        sizes = torch.zeros(2, len(part))
        for _, tokens, in_word, _ in segments(part, ""):
            own, rows = tokens[in_word].float(), in_word.nonzero()[:, 0]
            outputs = torch.stack([own @ down.T @ up.T, own @ weight.T])
            sizes.index_add_(1, rows, outputs.square().sum(2))
        found.append((sizes[0] / sizes[1]).sqrt())
    return torch.cat(found)
