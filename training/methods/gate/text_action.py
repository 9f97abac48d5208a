"""Find the action of a gate in two blocks that see only the prompt, with no picture and no other block.

A norm follows each layer there, so no one vector can replace a token. The action has three parts instead:

1. The gate's vector takes the place of the first feed-forward layer's output, and so flags the token.
2. The second block's attention passes the flag on to the rest of the lettering. With a causal encoder, a
   word's first token cannot know how the word ends.
3. Neurons of the second feed-forward layer fire only above a second threshold on that flag. They cancel what
   they can of the token's own state, which garbles the word.

Its teacher is what the two blocks make of the same prompt with the neutral word.
"""

import math
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, silu, softplus

from ....adapters.encoded_prompts import EncodedPrompts
from ....core.batches import chunks, shuffled_batch
from ...engine.cache import Tensors
from . import Gate
from .action import PROBED, between, stacked
from .classifier import constant_direction
from .host import Host, added, adding, alone, inputs_of, output_of, refined_mask
from .lessons import Lesson
from .spare_direction import fixed_states, written_directions
from .states import HARMLESS

UNITS = 1.0, 30.0  # the least and the most of the vector that a token gets in training
ALSO_FIRING = 0.2  # behind a causal encoder, often only a word's last token fires
SIZE = 4.0  # of one unit, as a multiple of the layer's own output
# A flag is read in units of its spread on tokens that carry none.
THRESHOLD, FLAGGED = 10.0, 20.0
SHARPNESS = 8.0  # of the second threshold
RIDGE, REGRESSION_RIDGE = 0.003, 0.1  # of the states' mean variance
# The norms leave too little room to reach the teacher, and what is left of a word stays legible. So the
# target lies beyond the teacher, by so many times what sets the token apart from other words' tokens.
OVERSHOOT = 4.0
FOLLOWING = 3  # the tokens after the lettering that may be flagged too, as they have seen it
# Beside the error on the lettering, the weights of that on the scene, on prompts with no flag, and on flags.
SCENE_WEIGHT, KEEP_WEIGHT, FLAG_WEIGHT = 2.0, 1000.0, 1.0


class Item(NamedTuple):
    lesson: Lesson
    amounts: torch.Tensor  # [length]: the units of the vector that each token gets


class Frame(NamedTuple):
    """This describes a layer's usual inputs. Parameters are learnt in it, so one rate suits any model."""

    whiten: torch.Tensor
    one: torch.Tensor

    @classmethod
    def of(cls, states: torch.Tensor) -> "Frame":
        # This file's decompositions run on the CPU, as a Mac's GPU has neither them nor float64.
        squares, axes = torch.linalg.eigh((states.T @ states / len(states)).cpu().double())
        spread = torch.linalg.eigh(torch.cov(states.T).cpu().double())
        whiten = axes / (squares + RIDGE * spread.eigenvalues.mean()).sqrt()
        one = constant_direction(states.mean(0).cpu().double(), *spread)
        return cls(whiten.float().to(states.device), one.float().to(states.device))

    def reader(self, direction: torch.Tensor) -> torch.Tensor:
        """Return a row whose product with the usual inputs has a spread of at most 1."""
        return self.whiten @ direction / direction.norm()


def find_text_action(host: Host, lessons: Sequence[Lesson], settings: Gate, seed: int, name: str) -> Tensors:
    """Return `vector`, what `TextAction.measured` gives, and what the second block's edits need."""
    action = TextAction(host, lessons, settings, seed)
    with action.hooked():
        action.start()
        if host.learns:
            host.learn(action, name)
        action.settle()
        found = {**action.matrices(), **action.measured()}
        found["written"] = written_directions(host, host.denoiser(), found["reader"])
    return {key: tensor.detach().cpu() for key, tensor in found.items()}


class TextAction:
    """This fires the gate by hand, and is the `Learner` of the action. Use it inside `hooked`."""

    def __init__(self, host: Host, lessons: Sequence[Lesson], settings: Gate, seed: int) -> None:
        assert host.text_blocks
        self._host, self._blocks, self._denoiser = host, host.text_blocks, host.denoiser()
        self._lessons, self._settings, self._seed = lessons, settings, seed
        self._spreads: dict[str, torch.Tensor] = {}  # of each hooked layer's outputs
        self._acting: tuple[torch.Tensor, Tensors] | None = None  # amounts [n, length], and `matrices`
        self._flags = self._inputs = torch.empty(0)  # of the second feed-forward layer, in the last pass
        self.parameters: list[torch.Tensor] = []

    def hooked(self) -> AbstractContextManager[None]:
        last = self._blocks.feed_forward
        paths = self._host.feed_forward.second, *self._blocks.attention, last.first, last.second
        return adding(self._denoiser, paths, self._add)

    @torch.no_grad()
    def start(self) -> None:
        """Set the parameters in closed form. Then only the tokens that the gate fires on are changed."""
        usual: list[list[torch.Tensor]] = [[], []]
        owns, targets, lettering = [], [], []
        for part in chunks(self._lessons, self._host.micro_batch):
            text = EncodedPrompts.concat([lesson.asked for lesson in part])
            (own, target, inside), both = self._targets(part), self._states(*alone(self._host, text))
            for found, states in zip(usual, both, strict=True):
                found.append(states[refined_mask(self._blocks, text)])
            owns.append(own[inside])
            targets.append(target[inside])
            lettering.append(both[1][inside])
        self._frames = [Frame.of(torch.cat(found)) for found in usual]
        self._centre = (own := torch.cat(owns)).mean(0)
        step = self._overshot(own, torch.cat(targets)) - own
        self._error_unit, width = step.square().mean(), step.shape[1]
        flag = torch.randn(width, generator=torch.Generator().manual_seed(self._seed)).to(step)
        parameters = (
            flag + step.mean(0) / step.mean(0).std(),
            *step.new_ones(2, width),
            step.new_zeros(2, width),
            *_regression(torch.cat(lettering) @ self._frames[1].whiten, step, self._neurons()),
        )
        self.parameters = [each.contiguous().clone() for each in parameters]
        self._aim_readers()
        for parameter in self.parameters:
            parameter.requires_grad_()

    def _aim_readers(self) -> None:
        """Point each reader in the direction in which fired tokens differ most from the others."""
        fired: list[list[torch.Tensor]] = [[], []]
        for part in chunks(self._probes(), self._host.micro_batch):
            for found, states in zip(fired, self._states(*self._arguments(part)), strict=True):
                found.append(states[stacked([item.amounts for item in part], states) > 0])
        for reader, found, frame in zip(self.parameters[1:3], fired, self._frames, strict=True):
            reader.copy_(torch.cat(found).mean(0) @ frame.whiten)
            reader /= reader.std()

    @torch.no_grad()
    def settle(self) -> None:
        """Turn the attention's reader away from the states that cannot be cleared for it."""
        self._acting, reader = None, self.parameters[1]
        fixed = fixed_states(self._host, self._denoiser, self._lessons[0].asked) @ self._frames[0].whiten
        reader -= torch.linalg.pinv(fixed.cpu()).to(fixed) @ (fixed @ reader)

    def _states(self, noisy: torch.Tensor, times: torch.Tensor, text: EncodedPrompts) -> list[torch.Tensor]:
        """Return the inputs of the second block's attention, and of its feed-forward layer."""
        paths = self._blocks.attention[0], self._blocks.feed_forward.first
        return inputs_of(self._denoiser, paths, noisy, times, text)

    def _probes(self) -> list[Item]:
        return self._items(self._lessons[:PROBED], random.Random(self._seed))

    def matrices(self) -> Tensors:
        """Return the parameters in the model's own units."""
        vector, reader, flag, shifts, values, outputs = self.parameters
        early, late = self._frames
        spreads = torch.stack([self._spreads[path] for path in self._blocks.attention])
        size = SIZE * self._spreads[self._blocks.feed_forward.second] / SHARPNESS / math.sqrt(len(values) + 1)
        return {
            "vector": SIZE * self._spreads[self._host.feed_forward.second] * vector / vector.std(),
            "reader": early.reader(reader) / FLAGGED,
            "shifts": spreads[:, None] * shifts,
            "flag": late.reader(flag),
            "one": late.one,
            "values": torch.cat([late.one[None], values @ late.whiten.T / math.sqrt(len(vector))]),
            "outputs": size * outputs,
        }

    def batch(self, step: int) -> list[Item]:
        lessons = shuffled_batch(self._lessons, self._settings.batch, step, self._seed)
        return self._items(lessons, random.Random(f"{self._seed} step {step}"))

    def loss(self, items: Sequence[Item]) -> torch.Tensor:
        own, target, inside = self._targets([item.lesson for item in items])
        present = refined_mask(self._blocks, EncodedPrompts.concat([item.lesson.asked for item in items])).to(
            own.device
        )
        target = self._overshot(own, target).where(inside[..., None], target)
        # Both kinds of row share one pass. Gradient checkpointing runs the hooks again in the backward
        # pass, and they would then see the amounts of whichever pass came last.
        unfired = [item._replace(amounts=0 * item.amounts) for item in items]
        acted, idle = self._refined([*items, *unfired]).chunk(2)
        acted_flags, idle_flags = self._flags.chunk(2)
        errors = (acted - target).square().mean(2) / self._error_unit
        after = pad(inside, (FOLLOWING, 0)).unfold(1, FOLLOWING + 1, 1).any(2)
        flags = _mean(softplus(FLAGGED - acted_flags), inside)
        flags = flags + _mean(softplus(acted_flags - THRESHOLD / 2), present & ~after)
        flags = flags + softplus(idle_flags.where(present, -THRESHOLD).amax(1) - THRESHOLD / 2)
        leak = _mean((idle - own).square().mean(2) / self._error_unit, present)
        losses = _mean(errors, inside) + SCENE_WEIGHT * _mean(errors, present & ~inside)
        return (losses + KEEP_WEIGHT * leak + FLAG_WEIGHT * flags).sum() / self._settings.batch

    @torch.no_grad()
    def measured(self) -> Tensors:
        """Return `left`, how much the lettering's tokens keep of what tells them apart: 1 if untouched.

        `flagged` [n, width] is what the second feed-forward layer gets of those tokens.
        """
        before, after, flagged = [], [], []
        for part in chunks(self._probes(), self._host.micro_batch):
            own, _, inside = self._targets([item.lesson for item in part])
            before.append(own[inside])
            after.append(self._refined(part)[inside])
            flagged.append(self._inputs[inside])
        own, changed = (states - states.mean(0) for states in map(torch.cat, (before, after)))
        return {"left": (own * changed).sum() / own.square().sum(), "flagged": torch.cat(flagged)}

    def _overshot(self, own: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return target - OVERSHOOT * (own - self._centre)

    def _neurons(self) -> int:
        layer = self._denoiser.layer(self._blocks.feed_forward.second).module
        return max(2, min(self._settings.erasing, layer.in_features // 4))

    def _items(self, lessons: Sequence[Lesson], rng: random.Random) -> list[Item]:
        return [Item(each, between(*UNITS, rng) * each.firing(rng, ALSO_FIRING)) for each in lessons]

    @torch.no_grad()
    def _targets(self, lessons: Sequence[Lesson]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the base's refined tokens, what they are to become, and the mask of the lettering."""
        self._acting = None
        own, taught = (
            output_of(self._denoiser, self._blocks.last, *alone(self._host, EncodedPrompts.concat(side)))
            for side in zip(*((lesson.asked, lesson.taught) for lesson in lessons), strict=True)
        )
        target, inside = own.clone(), torch.zeros(own.shape[:2], dtype=torch.bool, device=own.device)
        for row, lesson in enumerate(lessons):
            asked, neutral = (lesson.roles >= HARMLESS).nonzero()[:, 0], lesson.neutral.nonzero()[:, 0]
            start, end, rest = int(asked[0]), int(asked[-1]) + 1, int(neutral[-1]) + 1
            inside[row, start:end], target[row, start:end] = True, taught[row, neutral].mean(0)
            later = min(int(lesson.asked.mask.sum()) - end, int(lesson.taught.mask.sum()) - rest)
            target[row, end : end + later] = taught[row, rest : rest + later]
        return own, target, inside

    def _refined(self, items: Sequence[Item]) -> torch.Tensor:
        return output_of(self._denoiser, self._blocks.last, *self._arguments(items))

    def _arguments(self, items: Sequence[Item]) -> tuple[torch.Tensor, torch.Tensor, EncodedPrompts]:
        text = EncodedPrompts.concat([item.lesson.asked for item in items])
        amounts = stacked([item.amounts for item in items], refined_mask(self._blocks, text))
        self._acting = amounts.to(self._host.device), self.matrices()
        return alone(self._host, text)

    def _add(self, path: str, outputs: slice, _: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if path not in self._spreads:
            self._spreads[path] = output[..., outputs].detach().float().std()
        if not self._acting:
            return output
        (amounts, action), states = self._acting, inputs[0].float()
        if path == self._blocks.feed_forward.first:
            self._inputs, self._flags = states, (states @ action["flag"]).float()
            return output
        if path == self._host.feed_forward.second:
            change = amounts[..., None] * action["vector"]
        elif path in self._blocks.attention:
            change = (states @ action["reader"])[..., None] * action["shifts"][
                self._blocks.attention.index(path)
            ]
        else:
            opened = silu(SHARPNESS * (self._flags - THRESHOLD * (self._inputs @ action["one"])))
            change = opened[..., None] * (self._inputs @ action["values"].T) @ action["outputs"].T
        return added(output, outputs, change)


def _regression(states: torch.Tensor, steps: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit `steps` by their mean and a low-rank map of whitened `states`. Return neurons' values and outputs.

    The first of the `count` neurons writes the mean, and needs no value. Both results have a spread near 1.
    """
    width, mean = steps.shape[1], steps.mean(0)
    moment = states.T @ states / len(states) + REGRESSION_RIDGE * torch.eye(width, device=steps.device)
    fit = torch.linalg.solve(moment.cpu(), (states.T @ (steps - mean) / len(steps)).cpu()).to(steps)
    axes = torch.linalg.svd((states @ fit).cpu(), full_matrices=False).Vh[: count - 1].to(steps)
    axes = pad(axes, (0, 0, 0, count - 1 - len(axes)))
    sizes = (states @ fit @ axes.T).std(0).clamp(min=1e-6)
    outputs = torch.cat([mean[:, None], axes.T * sizes], 1) / steps.std()
    return (fit @ axes.T / sizes).T * math.sqrt(width), outputs * math.sqrt(count)


def _mean(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return each row's mean over its masked tokens."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)
