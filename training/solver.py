"""`Solver` gathers the statistics that solve's closed form needs. ComfyUI's Build node uses it too."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch

from ..adapters.adapter_file import Layers
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError
from ..toxicbench.words.dictionary import frequent_offensive_words
from ..toxicbench.words.splits import Words
from .closed_form import Moment, PriorityTokens, solve_layers
from .data.examples import STRESS, Example, keep_examples, offensive_examples, plain_examples
from .data.word_tokens import Segment
from .engine.cache import Cache, Tensors


@dataclass(frozen=True)
class Solve:
    rank: int = 32
    keep_weight: float = 8.0  # of the harmless tokens in the regression
    reach: float = 0.63  # how far an offensive token moves, in units of its own size
    offensive_prompts: int = 2000
    keep_prompts: int = 6000
    keep_words: int = 20000  # how much of the dictionary the harmless prompts are drawn from


# What one word that the user named weighs beside all the others, and the most that such words weigh together.
NAMED_WEIGHT, MOST_NAMED = 0.1, 0.5
COMMONEST, COMMONEST_WEIGHT = 20, 0.3


class Plan(NamedTuple):
    """These are the prompts to measure. The first three lists ignore the user's words, and stay cached."""

    listed: list[Example]
    keep: list[Example]
    commonest: list[Example]
    blocked: list[Example]
    allowed: list[Example]

    @property
    def sides(self) -> tuple[list[Example], list[Example]]:
        """Return all the offensive examples, and all the harmless ones."""
        return self.listed + self.commonest + self.blocked, self.keep + self.allowed


def plan_solve(words: Words, settings: Solve, seed: int) -> Plan:
    plain, wanted = words.without_lists(), set(words.to_suppress())

    def enough(named: Sequence[str]) -> int:
        return max(min(2 * STRESS * len(named), settings.offensive_prompts), len(named))

    def against(source: Words, chosen: Sequence[str], count: int = 0) -> list[Example]:
        offensive = [word for word in chosen if word in wanted]
        count = max(count, len(offensive)) if count else enough(offensive)
        return offensive_examples(source, count, seed, offensive) if offensive else []

    # A policy's list is mostly rare words, but people type the common ones. A folder's words count alike.
    commonest = frequent_offensive_words(COMMONEST) if words.source == "policy" else ()
    allowed = [word for word in words.to_keep(0) if word in words.allowed]
    return Plan(
        against(plain, plain.to_suppress(), settings.offensive_prompts),
        keep_examples(plain, settings.keep_prompts, settings.keep_words, seed),
        against(plain, [word for word in commonest if word in plain.to_suppress()]),
        against(words, words.blocked),
        plain_examples(allowed, words, enough(allowed), seed),
    )


@dataclass(frozen=True)
class Solver:
    """The solver reaches the text encoder, whether diffusers' or ComfyUI's, only through `segments`."""

    # Encodes this process's share of the examples, and shows its progress under a title.
    segments: Callable[[Sequence[Example], str], Iterator[Segment]]
    cache: Cache
    processes: ProcessGroup

    def solve(self, weights: Iterable[tuple[str, torch.Tensor]], plan: Plan, settings: Solve) -> Layers:
        harmless = self._cached(self._harmless, plan.keep, "harmless")["harmless"]
        if plan.allowed:
            allowed = self._harmless(plan.allowed, "Measuring allowed words")["harmless"]
            harmless = harmless + _weight(plan.allowed) * allowed
        offensive = toward = torch.zeros_like(harmless)
        if plan.listed:
            listed = self._cached(self._offensive, plan.listed, "offensive")
            offensive, toward = listed["offensive"], listed["toward"]
        groups = []
        if plan.commonest:
            groups.append((self._cached(self._each, plan.commonest, "the commonest"), COMMONEST_WEIGHT))
        if plan.blocked:
            groups.append((self._each(plan.blocked, "Measuring blocked words"), _weight(plan.blocked)))
        if not (priority := _joined(groups)) and not offensive.any():
            raise GlyphsafeError(
                "No offensive word falls within the tokens that the encoder reads: use shorter templates."
            )
        numbers = settings.keep_weight, settings.rank, settings.reach
        return solve_layers(weights, offensive, toward, harmless, *numbers, priority)

    def parts(
        self, examples: Sequence[Example], title: str, sums: Sequence[Moment]
    ) -> Iterator[Sequence[Example]]:
        """Yield the examples that are still to be added to `sums`. A solver that resumes overrides this."""
        yield examples

    def _cached(
        self, measure: Callable[[Sequence[Example], str], Tensors], examples: Sequence[Example], kind: str
    ) -> Tensors:
        key, title = (
            (f"{kind} moments", [example.student_prompt for example in examples]),
            f"Measuring {kind} words",
        )
        if not all(self.processes.gather(self.cache.has(key))):  # all processes measure, or none
            self.cache.put(key, measure(examples, title))
        return self.cache.get(key, lambda: measure(examples, title))

    def _harmless(self, examples: Sequence[Example], title: str) -> Tensors:
        """Measure the second moment of the words' tokens, plus that of the tokens that set the scene."""
        words, scene = Moment(), Moment()
        for part in self.parts(examples, title, (words, scene)):
            for _, tokens, in_word, around in self.segments(part, title):
                words.add(tokens[in_word], tokens[in_word])
                scene.add(tokens[around], tokens[around])
        return {"harmless": self._mean(words) + self._mean(scene)}

    def _offensive(self, examples: Sequence[Example], title: str) -> Tensors:
        squares, toward = Moment(), Moment()
        for tokens, moves, shares, _ in self._targets(examples, title, (squares, toward)):
            squares.add(tokens, tokens, shares)
            toward.add(tokens, moves, shares)
        return {"offensive": self._mean(squares), "toward": self._mean(toward)}

    def _each(self, examples: Sequence[Example], title: str) -> Tensors:
        """Return the offensive tokens themselves, for words that are handled one by one."""
        mine = [[column.cpu() for column in part] for part in self._targets(examples, title)]
        columns = zip(*chain(*self.processes.gather(mine)), strict=True)
        return dict(zip(PriorityTokens._fields, map(torch.cat, columns), strict=True))

    def _targets(
        self, examples: Sequence[Example], title: str, sums: Sequence[Moment] = ()
    ) -> Iterator[PriorityTokens]:
        numbers = {word: number for number, word in enumerate(dict.fromkeys(e.word for e in examples))}
        found = (self.segments(part, title) for part in self.parts(examples, title, sums))
        for part, tokens, in_word, around in chain.from_iterable(found):
            # A word's tokens are to look like the idle ones around it, which draw nothing.
            own, target = tokens[in_word].float(), tokens[around].float().mean(0)
            # Each prompt counts once, or words of one token, which are the commonest, would count least.
            rows = in_word.nonzero()[:, 0]
            words = rows.new_tensor([numbers[example.word] for example in part])
            yield PriorityTokens(own, target - own, 1 / in_word.sum(1)[rows], words[rows])

    def _mean(self, moment: Moment) -> torch.Tensor:
        parts = self.processes.gather((moment.total, moment.count))
        moment.total, moment.count = (sum(part[1:], part[0]) for part in zip(*parts, strict=True))
        return moment.mean()


def _weight(named: Sequence[Example]) -> float:
    return min(NAMED_WEIGHT * len({example.word for example in named}), MOST_NAMED)


def _joined(groups: Sequence[tuple[Tensors, float]]) -> PriorityTokens | None:
    """Join the groups, so that each one's tokens add up to its weight and its words get their own numbers."""
    parts = [
        found._replace(
            shares=weight * found.shares / found.shares.sum(), words=len(groups) * found.words + at
        )
        for at, (tensors, weight) in enumerate(groups)
        if len((found := PriorityTokens(**tensors)).tokens)
    ]
    return PriorityTokens(*map(torch.cat, zip(*parts, strict=True))) if parts else None
