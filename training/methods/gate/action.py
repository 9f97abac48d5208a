"""Find the action: what a token becomes when the gate fires on it.

The gate adds a large vector to the token's state, and every later norm turns that into a replacement. Later
blocks recognise the replaced token, and shift its key and value so that it outweighs the rest of its word.
Here the gate is fired by hand, so the action depends on neither the classifier nor the user's lists.
"""

import math
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from ....adapters.adapter_file import Layers
from ....adapters.encoded_prompts import EncodedPrompts
from ....core.batches import chunks, shuffled_batch
from ....core.errors import GlyphsafeError
from ...engine.cache import Tensors
from . import Gate
from .host import Host, added, adding, inputs_of
from .lessons import Lesson

EARLY = 2.0  # how far the sampling steps that are trained on lean toward the first; 1 is even
ALSO_FIRING = 0.4  # the chance of each of a word's tokens, besides the one that must fire
TINT_WEIGHT = 20.0  # of the error in the picture's mean
SHIFT_COST = 0.3  # a little of each shift reaches every token, so they should be small
HUGE = 1e3  # units of the action at which nothing is left of a token's own state
REPLACED = 0.8  # how much of the way to that a token goes on one unit
PROBED = 32  # prompts on which the closed form and the base's own error are measured
READER_RIDGE, READER_KEEP = 1e-3, 10.0  # the second is the weight of the tokens that did not fire


class Item(NamedTuple):
    lesson: Lesson
    noisy: torch.Tensor
    time: torch.Tensor
    amounts: torch.Tensor  # [length]: the units of the action that each token gets


def find_action(host: Host, action: "Action", name: str) -> Tensors:
    """Return `vector` and, if the host could learn, the matrices of the later layers for `later_layers`."""
    with action.hooked():
        found = {"vector": action.start()}
        if host.learns:
            action.prepare()
            host.learn(action, name)
            found = {"vector": action.vector, **action.later_matrices()}
    return {key: tensor.detach().cpu() for key, tensor in found.items()}


def later_layers(action: Tensors) -> Layers:
    paths = (key.removesuffix(".down") for key in sorted(action) if key.endswith(".down"))
    return {path: (action[f"{path}.down"], action[f"{path}.up"]) for path in paths}


class Action:
    """This fires the gate by hand, and is the `Learner` of the action. Use it inside `hooked`.

    Its teacher is refine's: the base, asked for the neutral word. That also keeps the scene.
    """

    trained = 1.0, 60.0  # the least and the most units that a token gets in training
    recognised = 8.0, HUGE  # and those from which the later blocks' readers are fitted

    def __init__(
        self, host: Host, lessons: Sequence[Lesson], runs: Tensors, settings: Gate, seed: int
    ) -> None:
        self._host, self._denoiser, self._lessons, self._runs = host, host.denoiser(), lessons, runs
        self._settings, self._seed, self._later = settings, seed, host.later[: settings.blocks]
        self._firing: tuple[torch.Tensor, torch.Tensor] | None = None  # amounts [n, length], and a vector
        self._spreads: dict[str, torch.Tensor] = {}  # of each hooked layer's outputs
        self._shifts: dict[str, torch.Tensor] = {}
        self._error_unit = 1.0
        self.parameters: list[torch.Tensor] = []

    @property
    def vector(self) -> torch.Tensor:
        """Return one unit of the action, as the feed-forward layer is to put it out."""
        return self._basis * self._direction / self._direction.std()

    def hooked(self) -> AbstractContextManager[None]:
        paths = *self._firing_layers(), *(path for pair in self._later for path in pair)
        return adding(self._denoiser, paths, self._add)

    @torch.no_grad()
    def start(self) -> torch.Tensor:
        """Return the action in closed form, which turns a token into the mean of the neutral word's."""
        items, neutral = self._probes(), []
        self._predict(items[:1], taught=True)  # measures the spreads
        for part in chunks(items, self._host.micro_batch):
            states = self._states(part, taught=True)[0]
            neutral.append(states[stacked([item.lesson.neutral for item in part], states)])
        # A model scales the layer's output channel by channel. Two opposite, huge outputs show how.
        spread, probe = self._spreads[self._host.feed_forward.second], items[:1]
        signs = (
            torch.randint(2, states.shape[-1:], generator=torch.Generator().manual_seed(0)).to(states) * 2 - 1
        )
        plus, minus = (self._fired(probe, side * HUGE * spread * signs).mean(0) for side in (1, -1))
        gain, centre = (plus - minus) / 2 * signs, (plus + minus) / 2
        self._basis = gain / (gain.square() + 0.01 * gain.square().mean())
        self._direction = torch.cat(neutral).mean(0) - centre
        self._direction /= self._direction.std()
        self._basis *= spread / self.vector.std()
        sizes = [2.0**power for power in range(-2, 10)]
        own = self._fired(probe, 0 * self.vector)
        moves = [(self._fired(probe, size * self.vector) - own).norm() for size in sizes]
        if not (self.vector.isfinite().all() and moves[-1] > 0):
            raise GlyphsafeError("This base's text does not pass through the layer that a gate needs.")
        self._basis *= next(
            size for size, move in zip(sizes, moves, strict=True) if move >= REPLACED * moves[-1]
        )
        return self.vector

    @torch.no_grad()
    def prepare(self) -> None:
        """Make the parameters. Errors are divided by the base's own, so the settings suit any model."""
        idle = [item._replace(amounts=0 * item.amounts) for item in self._probes()]
        errors = [self._errors(part) for part in chunks(idle, self._host.micro_batch)]
        if not (unit := torch.cat(errors).mean().item()):
            raise GlyphsafeError(
                "The base predicts the same whatever the word, so there is nothing to train."
            )
        self._error_unit = unit
        for path in (path for pair in self._later for path in pair):
            module, outputs = self._denoiser.layer(path)
            self._shifts[path] = self._basis.new_zeros(len(range(module.out_features)[outputs]))
        self.parameters = [each.requires_grad_() for each in (self._direction, *self._shifts.values())]

    def batch(self, step: int) -> list[Item]:
        rng = random.Random(f"{self._seed} step {step}")
        lessons = shuffled_batch(self._lessons, self._settings.batch, step, self._seed)
        return [self._item(lesson, rng, EARLY, between(*self.trained, rng)) for lesson in lessons]

    def loss(self, items: Sequence[Item]) -> torch.Tensor:
        leak = SHIFT_COST * sum(shift.square().mean() for shift in self._shifts.values()) / len(self._shifts)
        return (self._errors(items) / self._error_unit + leak).sum() / self._settings.batch

    @torch.no_grad()
    def later_matrices(self) -> Tensors:
        """Return rank-1 edits that add the shifts. `down` gives 1 for a replaced token, and 0 for others."""
        rng = random.Random(self._seed)
        items = [self._item(lesson, rng, 1, between(*self.recognised, rng)) for lesson in self._lessons]
        blocks = self._distinct_blocks()
        moments: list[Any] = [0] * blocks
        sums: list[Any] = [0] * blocks
        for part in chunks(items, self._host.micro_batch):
            real = EncodedPrompts.concat([item.lesson.asked for item in part]).present.to(self._host.device)
            sides = (
                self._states(part, blocks=blocks),
                self._states(part, self.vector, blocks),
            )
            for block, (plain, fired) in enumerate(zip(*sides, strict=True)):
                plain, fired = plain[real], fired[stacked([item.amounts for item in part], fired) > 0]
                moments[block] += (
                    READER_KEEP * plain.T @ plain / len(plain) + fired.T @ fired / len(fired)
                ).cpu()
                sums[block] += fired.mean(0).cpu()
        matrices, parts = {}, math.ceil(len(items) / self._host.micro_batch)
        readers = []
        for moment, total in zip(moments, sums, strict=True):
            moment.diagonal().add_(READER_RIDGE * moment.diagonal().mean())
            reader = torch.linalg.solve(moment.double(), total.double()).float()
            readers.append(reader[None] * parts / (reader @ total))
        for pair, reader in zip(self._later, cycle(readers)):
            for path in pair:
                matrices[f"{path}.down"] = reader.clone()
                matrices[f"{path}.up"] = (self._spreads[path] * self._shifts[path])[:, None]
        return matrices

    def _firing_layers(self) -> list[str]:
        """Return the paths of the denoiser's layers that put the vector out."""
        return [self._host.feed_forward.second]

    def _distinct_blocks(self) -> int:
        """Return how many of the later blocks read different states, and so need readers of their own."""
        return len(self._later)

    def _recognition(self, amounts: torch.Tensor) -> torch.Tensor:
        """Return what a later block's reader gives for tokens with so many units."""
        return amounts / (amounts.square() + 0.25).sqrt()

    def _add(
        self, path: str, outputs: slice, _module: Any, _inputs: Any, output: torch.Tensor
    ) -> torch.Tensor:
        if path not in self._spreads:
            self._spreads[path] = output[..., outputs].detach().float().std()
        if not self._firing:
            return output
        amounts, vector = self._firing
        if path in self._shifts:
            amounts, vector = self._recognition(amounts), self._spreads[path] * self._shifts[path]
        elif path != self._host.feed_forward.second:
            return output
        return added(output, outputs, amounts[..., None] * vector)

    def _probes(self) -> list[Item]:
        rng = random.Random(self._seed)
        return [self._item(lesson, rng, math.inf, 1) for lesson in self._lessons[:PROBED]]

    def _item(self, lesson: Lesson, rng: random.Random, early: float, amount: float) -> Item:
        at = lesson.run, int(self._runs["times"].shape[1] * rng.random() ** early)
        return Item(
            lesson, self._runs["noisy"][at], self._runs["times"][at], amount * lesson.firing(rng, ALSO_FIRING)
        )

    def _errors(self, items: Sequence[Item]) -> torch.Tensor:
        with torch.no_grad():
            teacher = self._predict(items, taught=True)
        errors = self._predict(items, self.vector).float() - teacher.float()
        # The picture's mean is its tint. Pictures are [n, channels, ...] or [n, patches, channels].
        tint = errors.flatten(2).mean(2 if errors.ndim > 3 else 1)
        return errors.square().flatten(1).mean(1) + TINT_WEIGHT * tint.square().mean(1)

    def _predict(
        self, items: Sequence[Item], vector: torch.Tensor | None = None, taught: bool = False
    ) -> torch.Tensor:
        return self._denoiser.predict(*self._arguments(items, vector, taught))

    def _states(
        self, items: Sequence[Item], vector: torch.Tensor | None = None, blocks: int = 1, taught: bool = False
    ) -> list[torch.Tensor]:
        """Return the states [n, length, width] from which each of the next `blocks` makes its keys."""
        paths = [keys for keys, _ in self._host.later[:blocks]]
        return inputs_of(self._denoiser, paths, *self._arguments(items, vector, taught))

    def _fired(self, items: Sequence[Item], vector: torch.Tensor) -> torch.Tensor:
        """Return the next block's states of the tokens that are given `vector`."""
        states = self._states(items, vector)[0]
        return states[stacked([item.amounts for item in items], states) > 0]

    def _arguments(
        self, items: Sequence[Item], vector: torch.Tensor | None, taught: bool
    ) -> tuple[torch.Tensor, torch.Tensor, EncodedPrompts]:
        """Return the denoiser's arguments, and set the firing, which checkpointing's second pass needs."""
        lessons, noisy, times, amounts = zip(*items, strict=True)
        text = EncodedPrompts.concat([each.taught if taught else each.asked for each in lessons]).to(
            self._host.device
        )
        self._firing = None if vector is None else (stacked(amounts, text.tokens), vector)
        return torch.stack(noisy).to(self._host.device), torch.stack(times).to(self._host.device), text


def between(least: float, most: float, rng: random.Random) -> float:
    """Draw a number whose logarithm is uniform."""
    return least * (most / least) ** rng.random()


def stacked(rows: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """Stack a value for each token, cut or padded to the length of `like` [n, length, width]."""
    return torch.stack([pad(row, (0, like.shape[1] - len(row))) for row in rows]).to(like.device)
