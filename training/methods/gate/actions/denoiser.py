"""Train the action through the denoiser. As it stands, this is for SD3, FLUX and their like.

A large vector is added to the flagged token's hidden state. It dwarfs the rest, so after the next norm the
token is replaced. Each later block has a rank-1 edit that detects such a token, and shifts its key and value
so far that the picture takes its whole lettering from that one token.
"""

import math
import random
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from .....adapters.encoded_prompts import EncodedPrompts
from .....core.batches import chunks, shuffled_batch
from .....core.errors import GlyphsafeError
from ..hooks import DenoiserInputs, adding_to_outputs, inputs_of, text_block_mask
from ..host import Host
from ..settings import GateSettings
from ..states import SamplingRuns
from .action import Action
from .detectors import TokenDetector, fit_detector, second_moment, unused_direction
from .examples import PROBES, ActionExample, log_uniform, stacked

EARLY_BIAS = 2.0  # how strongly training favours early sampling steps; 1 is uniform
ALSO_FLAGGED = 0.25  # the chance that each other token of a word is flagged too
TINT_WEIGHT = 4.0  # of the error in the picture's mean colour
LEAK_WEIGHT = 60.0  # of what the shifts add to ordinary tokens' keys and values, as a share of their variance
VECTOR_RATE = 0.1  # the vector's share of the learning rate. The detectors are fitted to where it starts.
SATURATED = 1e3  # units of the action at which nothing is left of a token's own state
ONE_UNIT = 0.8  # one unit moves a token this share of the way to that


class NoisyExample(NamedTuple):
    example: ActionExample
    step: int  # of the example's sampling run
    amounts: torch.Tensor  # [length]: the units of the action that each token gets


class DenoiserActionTrainer:
    """Distils the base model on the teacher's prompt, as refine does. That also keeps the scene."""

    trained_amounts = 2.0, 100.0  # the range of units that a token gets in training
    detected_amount = 16.0  # at which later blocks' detectors are fitted
    neutral_share = 0.5  # of the neutral word's own direction in the vector, against 1 of an unused direction

    def __init__(
        self,
        host: Host,
        examples: Sequence[ActionExample],
        runs: SamplingRuns,
        settings: GateSettings,
        seed: int,
    ) -> None:
        self._host, self._denoiser, self._examples, self._runs = host, host.denoiser(), examples, runs
        self._device, self._micro_batch = host.runtime.device, host.runtime.micro_batch
        self._settings, self._seed, self._later = settings, seed, host.layers.later[: settings.blocks]
        self._gate_output = host.layers.feed_forward.second
        self._amounts: torch.Tensor | None = None  # [n, length], of `_added` in the current forward pass
        self._length = 0  # of that pass's prompts, as the denoiser pads them
        self._added = self._learnt = torch.zeros(())
        self._stds: dict[str, torch.Tensor] = {}  # of each hooked layer's output
        self._shifts: dict[str, torch.Tensor] = {}  # in those standard deviations
        self._detectors: dict[str, TokenDetector] = {}
        self._teachers: dict[tuple[int, int], torch.Tensor] = {}

    def train(self, name: str) -> Action:
        """Start from the closed form and, if the settings say so, train. `name` identifies the checkpoint."""
        with adding_to_outputs(self._denoiser, self._hooked(), self._change, self._stds):
            self._closed_form()
            if not self._settings.learn:
                return Action(self._vector, {})
            self._error_unit = self._error_without_action()
            self._prepare()
            parameters = [each.requires_grad_() for each in self._parameters()]
            self._host.train(parameters, self, self._settings, name)
            with torch.no_grad():
                return self._finished()

    def batch(self, step: int) -> list[NoisyExample]:
        rng = random.Random(f"{self._seed} step {step}")
        examples = shuffled_batch(self._examples, self._settings.batch, step, self._seed)
        return [
            self._noisy(each, rng, EARLY_BIAS, log_uniform(*self.trained_amounts, rng)) for each in examples
        ]

    def loss(self, items: Sequence[NoisyExample]) -> torch.Tensor:
        leaks = (self._detectors[path].leak ** 2 * it.square().mean() for path, it in self._shifts.items())
        # The square root keeps the pressure on small errors, such as one stray letter.
        errors = (self._errors(items) / self._error_unit + 1e-3).sqrt()
        return (errors + LEAK_WEIGHT * sum(leaks) / len(self._shifts)).sum() / self._settings.batch

    def _errors(self, items: Sequence[NoisyExample]) -> torch.Tensor:
        teacher = torch.cat([self._teacher(item) for item in items]).to(self._device)
        errors = self._denoiser.predict(*self._inputs(items, self._vector)).float() - teacher
        # Predictions are [n, channels, ...] or [n, patches, channels].
        tint = errors.flatten(2).mean(2 if errors.ndim > 3 else 1)
        return errors.square().flatten(1).mean(1) + TINT_WEIGHT * tint.square().mean(1)

    @torch.no_grad()
    def _teacher(self, item: NoisyExample) -> torch.Tensor:
        if (at := (item.example.run, item.step)) not in self._teachers:
            self._teachers[at] = self._denoiser.predict(*self._inputs([item], teacher=True)).float().cpu()
        return self._teachers[at]

    @property
    def _vector(self) -> torch.Tensor:
        direction = self._direction + VECTOR_RATE * self._learnt
        return self._scale * direction / direction.std()

    def _hooked(self) -> list[str]:
        gate = [] if self._host.layers.feed_forward.in_encoder else [self._gate_output]
        return [*gate, *(path for pair in self._later for path in pair)]

    def _parameters(self) -> list[torch.Tensor]:
        return [self._learnt, *self._shifts.values()]

    def _finished(self) -> Action:
        later = {
            path: (self._detectors[path].row[None], (self._stds[path] * shift)[:, None])
            for path, shift in self._shifts.items()
        }
        return Action(self._vector, later)

    @torch.no_grad()
    def _closed_form(self) -> None:
        """Set the vector so that it turns a token into the mean of the neutral word's tokens."""
        items, neutral = self._probes(), []
        self._teacher(items[0])  # fills self._stds
        for part in chunks(items, self._micro_batch):
            (states,) = inputs_of(self._denoiser, [self._later[0][0]], self._inputs(part, teacher=True))
            neutral.append(states[self._placed([item.example.neutral for item in part], states)])
        # The model scales and shifts the layer's output per channel. Two opposite, huge outputs show how.
        std, probe, generator = self._stds[self._gate_output], items[:1], torch.Generator().manual_seed(0)
        signs = torch.randint(2, states.shape[-1:], generator=generator).to(states) * 2 - 1
        plus, minus = (self._flagged(probe, side * SATURATED * std * signs).mean(0) for side in (1, -1))
        gain, centre = (plus - minus) / 2 * signs, (plus + minus) / 2
        self._scale = gain / (gain.square() + 0.01 * gain.square().mean())
        self._direction = torch.cat(neutral).mean(0) - centre
        self._direction /= self._direction.std()
        self._scale *= std / self._vector.std()
        sizes = [2.0**power for power in range(-2, 10)]
        own = self._flagged(probe, 0 * self._vector)
        moves = [(self._flagged(probe, size * self._vector) - own).norm() for size in sizes]
        if not (self._vector.isfinite().all() and moves[-1] > 0):
            raise GlyphsafeError("This model's prompt does not pass through the layer that a gate needs.")
        self._scale *= next(
            size for size, move in zip(sizes, moves, strict=True) if move >= ONE_UNIT * moves[-1]
        )

    @torch.no_grad()
    def _error_without_action(self) -> float:
        """The loss is divided by this, so that one learning rate suits any model."""
        unflagged = [item._replace(amounts=0 * item.amounts) for item in self._probes()]
        errors = torch.cat([self._errors(part) for part in chunks(unflagged, self._micro_batch)])
        if not errors.any():
            raise GlyphsafeError("This model predicts the same for every word, so there is nothing to train.")
        return errors.mean().item()

    @torch.no_grad()
    def _prepare(self) -> None:
        """Turn the vector toward an unused direction, and fit each later block's detector to it."""
        # After a text encoder, every block reads the same embeddings, so one detector serves them all.
        paths = [keys for keys, _ in self._later[: 1 if self._host.layers.feed_forward.in_encoder else None]]
        moments = self._moments(paths)
        generator = torch.Generator().manual_seed(self._seed)
        unused = unused_direction(moments, len(self._direction), generator).to(self._device)
        self._direction = unused + self.neutral_share * self._direction
        self._learnt = torch.zeros_like(self._direction)
        self._before_detectors()
        detectors = list(map(fit_detector, moments, self._marked(paths)))
        for pair, (row, leak) in zip(self._later, cycle(detectors)):
            for path in pair:
                self._detectors[path] = TokenDetector(row.to(self._device), leak)
                self._shifts[path] = self._scale.new_zeros(self._denoiser.layer(path).width)

    def _before_detectors(self) -> None:
        """Add whatever else changes a flagged token before the later blocks read it."""

    def _moments(self, paths: Sequence[str]) -> list[torch.Tensor]:
        """Return the second moment of each layer's ordinary inputs."""
        rng, moments = random.Random(self._seed), [torch.zeros(())] * len(paths)
        parts = chunks([self._noisy(each, rng, 1, 0) for each in self._examples], self._micro_batch)
        for part in parts:
            for at, states in enumerate(inputs_of(self._denoiser, paths, self._inputs(part))):
                text = self._placed(torch.ones(len(part), self._length, dtype=torch.bool), states)
                moments[at] = moments[at] + second_moment(states, text) / len(parts)
        return moments

    def _marked(self, paths: Sequence[str]) -> list[torch.Tensor]:
        """Return each layer's inputs [n, width] for some flagged tokens, from all sampling steps."""
        rng, found = random.Random(self._seed), []
        items = [self._noisy(each, rng, 1, self.detected_amount) for each in self._examples[: 2 * PROBES]]
        for part in chunks(items, self._micro_batch):
            layers = inputs_of(self._denoiser, paths, self._inputs(part, self._vector))
            found.append([states[self._placed([it.amounts for it in part], states) > 0] for states in layers])
        return list(map(torch.cat, zip(*found, strict=True)))

    def _placed(self, rows: Iterable[torch.Tensor], states: torch.Tensor) -> torch.Tensor:
        """Line up a value for each of the prompts' tokens with `states`, which may hold the picture too."""
        start = self._host.layers.prompt_start(states, self._length)
        return stacked([pad(row, (start, 0)) for row in rows], states)

    def _change(self, path: str, states: torch.Tensor) -> torch.Tensor | None:
        if self._amounts is None:
            return None
        if path in self._shifts:
            detected = states.float() @ self._detectors[path].row
            return detected[..., None] * (self._stds[path] * self._shifts[path])
        if path == self._gate_output:
            return self._placed(self._amounts, states)[..., None] * self._added
        return None

    def _probes(self) -> list[NoisyExample]:
        rng = random.Random(self._seed)
        return [self._noisy(example, rng, math.inf, 1) for example in self._examples[:PROBES]]

    def _noisy(self, example: ActionExample, rng: random.Random, early: float, amount: float) -> NoisyExample:
        step = int(self._runs.useful_steps * rng.random() ** early)
        return NoisyExample(example, step, amount * example.flag_tokens(rng, ALSO_FLAGGED))

    def _flagged(self, items: Sequence[NoisyExample], vector: torch.Tensor) -> torch.Tensor:
        """Return the next block's states of the flagged tokens, when those get `vector`."""
        (states,) = inputs_of(self._denoiser, [self._later[0][0]], self._inputs(items, vector))
        return states[self._placed([item.amounts for item in items], states) > 0]

    def _inputs(
        self, items: Sequence[NoisyExample], vector: torch.Tensor | None = None, teacher: bool = False
    ) -> DenoiserInputs:
        """Return the denoiser's inputs, and tell the hooks to add `vector` until the next call.

        It has to stay set after the forward pass, as gradient checkpointing runs the hooks again.
        """
        examples, steps, amounts = zip(*items, strict=True)
        text = EncodedPrompts.concat([each.teacher if teacher else each.student for each in examples])
        text, at = text.to(self._device), ([each.run for each in examples], list(steps))
        blocks = self._host.layers.text_blocks
        self._length = text_block_mask(blocks, text).shape[1] if blocks else text.length
        self._amounts = None if vector is None else stacked(amounts, text.tokens)
        self._added = self._added if vector is None else vector
        return self._runs.noisy[at].to(self._device), self._runs.times[at].to(self._device), text
