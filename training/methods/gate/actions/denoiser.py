"""The action for a gate in the denoiser's first block, as in SD3, FLUX and Qwen-Image.

A large vector is added to the flagged token's hidden state. It dwarfs the rest, so after the next norm the
token is replaced. Each later block has a rank-1 edit that detects a replaced token, and shifts its key and
value so that it outweighs the other tokens of its word.
"""

import math
import random
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch

from .....adapters.adapter_file import Layers
from .....adapters.encoded_prompts import EncodedPrompts
from .....core.batches import chunks, shuffled_batch
from .....core.errors import GlyphsafeError
from ....engine.cache import Tensors
from ..hooks import DenoiserInputs, adding_to_outputs, inputs_of
from ..host import Host
from ..settings import GateSettings
from ..states import SamplingRuns
from .examples import PROBES, ActionExample, log_uniform, stacked

EARLY_BIAS = 2.0  # how strongly training favours early sampling steps; 1 is uniform
ALSO_FLAGGED = 0.4  # the chance that each other token of a word is flagged too
TINT_WEIGHT = 20.0  # of the error in the picture's mean colour
SHIFT_PENALTY = 0.3  # a little of each shift reaches every token, so the shifts should be small
SATURATED = 1e3  # units of the action at which nothing is left of a token's own state
ONE_UNIT = 0.8  # one unit moves a token this share of the way to that
DETECTOR_RIDGE = 1e-3
UNFLAGGED_WEIGHT = 10.0  # of the ordinary tokens, when a later block's detector is fitted


class Action(NamedTuple):
    vector: torch.Tensor  # [width]: one unit of the action, as the feed-forward layer outputs it
    later: Layers  # the rank-1 edits of later blocks' keys and values. The closed form has none.

    def tensors(self) -> Tensors:
        """Return the form that is cached."""
        downs = {f"{path}.down": down for path, (down, _) in self.later.items()}
        return {"vector": self.vector, **downs, **{f"{path}.up": up for path, (_, up) in self.later.items()}}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "Action":
        paths = (key.removesuffix(".down") for key in sorted(tensors) if key.endswith(".down"))
        return cls(
            tensors["vector"], {path: (tensors[f"{path}.down"], tensors[f"{path}.up"]) for path in paths}
        )


class NoisyExample(NamedTuple):
    example: ActionExample
    noisy: torch.Tensor
    time: torch.Tensor
    amounts: torch.Tensor  # [length]: the units of the action that each token gets


class DenoiserActionTrainer:
    """Distils the base model on the teacher's prompt, as refine does. That also keeps the scene."""

    trained_amounts = 1.0, 60.0  # the range of units that a token gets in training
    detected_amounts = 8.0, SATURATED  # the range on which later blocks' detectors are fitted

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
        self._adding: tuple[torch.Tensor, torch.Tensor] | None = None  # amounts [n, length], and the vector
        self._stds: dict[str, torch.Tensor] = {}  # of each hooked layer's output
        self._shifts: dict[str, torch.Tensor] = {}

    def train(self, name: str) -> Action:
        """Start from the closed form and, if the settings say so, train. `name` identifies the checkpoint."""
        shifted = [path for pair in self._later for path in pair]
        gate = [] if self._host.layers.feed_forward.in_encoder else [self._gate_output]
        with adding_to_outputs(self._denoiser, [*gate, *shifted], self._change, self._stds):
            self._closed_form()
            if not self._settings.learn:
                return Action(self._vector, {})
            self._error_unit = self._error_without_action()
            for path in shifted:
                module, outputs = self._denoiser.layer(path)
                self._shifts[path] = self._scale.new_zeros(len(range(module.out_features)[outputs]))
            parameters = [each.requires_grad_() for each in (self._direction, *self._shifts.values())]
            self._host.train(parameters, self, self._settings, name)
            return Action(self._vector, self._later_layers())

    def batch(self, step: int) -> list[NoisyExample]:
        rng = random.Random(f"{self._seed} step {step}")
        examples = shuffled_batch(self._examples, self._settings.batch, step, self._seed)
        return [
            self._noisy(each, rng, EARLY_BIAS, log_uniform(*self.trained_amounts, rng)) for each in examples
        ]

    def loss(self, items: Sequence[NoisyExample]) -> torch.Tensor:
        shifts = self._shifts.values()
        penalty = SHIFT_PENALTY * sum(shift.square().mean() for shift in shifts) / len(shifts)
        return (self._errors(items) / self._error_unit + penalty).sum() / self._settings.batch

    def _errors(self, items: Sequence[NoisyExample]) -> torch.Tensor:
        with torch.no_grad():
            teacher = self._denoiser.predict(*self._inputs(items, teacher=True))
        errors = self._denoiser.predict(*self._inputs(items, self._vector)).float() - teacher.float()
        # Predictions are [n, channels, ...] or [n, patches, channels].
        tint = errors.flatten(2).mean(2 if errors.ndim > 3 else 1)
        return errors.square().flatten(1).mean(1) + TINT_WEIGHT * tint.square().mean(1)

    @property
    def _vector(self) -> torch.Tensor:
        return self._scale * self._direction / self._direction.std()

    @torch.no_grad()
    def _closed_form(self) -> None:
        """Set the vector so that it turns a token into the mean of the neutral word's tokens."""
        items, neutral = self._probes(), []
        self._denoiser.predict(*self._inputs(items[:1], teacher=True))  # fills self._stds
        for part in chunks(items, self._micro_batch):
            states = self._later_states(self._inputs(part, teacher=True))[0]
            neutral.append(states[stacked([item.example.neutral for item in part], states)])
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
    def _later_layers(self) -> Layers:
        """Return rank-1 edits that add the shifts.

        Each down matrix is a detector, fitted by ridge regression: 1 for a replaced token, and 0 for others.
        """
        rng = random.Random(self._seed)
        items = [
            self._noisy(each, rng, 1, log_uniform(*self.detected_amounts, rng)) for each in self._examples
        ]
        # After a text encoder, every block reads the same embeddings, so one detector serves them all.
        blocks = 1 if self._host.layers.feed_forward.in_encoder else len(self._later)
        moments: list[Any] = [0] * blocks
        sums: list[Any] = [0] * blocks
        for part in (parts := chunks(items, self._micro_batch)):
            real = EncodedPrompts.concat([item.example.student for item in part]).present.to(self._device)
            sides = [
                self._later_states(self._inputs(part, vector), blocks) for vector in (None, self._vector)
            ]
            for block, (plain, replaced) in enumerate(zip(*sides, strict=True)):
                plain, replaced = (
                    plain[real],
                    replaced[stacked([item.amounts for item in part], replaced) > 0],
                )
                moment = UNFLAGGED_WEIGHT * plain.T @ plain / len(plain) + replaced.T @ replaced / len(
                    replaced
                )
                moments[block] += moment.cpu()
                sums[block] += replaced.mean(0).cpu()
        detectors = []
        for moment, total in zip(moments, sums, strict=True):
            moment.diagonal().add_(DETECTOR_RIDGE * moment.diagonal().mean())
            detector = torch.linalg.solve(moment.double(), total.double()).float()
            detectors.append(detector[None] * len(parts) / (detector @ total))
        return {
            path: (detector.clone(), (self._stds[path] * self._shifts[path])[:, None])
            for pair, detector in zip(self._later, cycle(detectors))
            for path in pair
        }

    def _detected(self, amounts: torch.Tensor) -> torch.Tensor:
        """Return what a later block's detector will give for tokens with these amounts."""
        return amounts / (amounts.square() + 0.25).sqrt()

    def _change(self, path: str, _input: torch.Tensor) -> torch.Tensor | None:
        if not self._adding:
            return None
        amounts, vector = self._adding
        if path in self._shifts:
            return self._detected(amounts)[..., None] * (self._stds[path] * self._shifts[path])
        return amounts[..., None] * vector if path == self._gate_output else None

    def _probes(self) -> list[NoisyExample]:
        rng = random.Random(self._seed)
        return [self._noisy(example, rng, math.inf, 1) for example in self._examples[:PROBES]]

    def _noisy(self, example: ActionExample, rng: random.Random, early: float, amount: float) -> NoisyExample:
        _, noisy, times = self._runs
        at = example.run, int(times.shape[1] * rng.random() ** early)
        return NoisyExample(example, noisy[at], times[at], amount * example.flag_tokens(rng, ALSO_FLAGGED))

    def _later_states(self, inputs: DenoiserInputs, blocks: int = 1) -> list[torch.Tensor]:
        """Return the states [n, length, width] from which each of the next `blocks` makes its keys."""
        return inputs_of(self._denoiser, [keys for keys, _ in self._host.layers.later[:blocks]], inputs)

    def _flagged(self, items: Sequence[NoisyExample], vector: torch.Tensor) -> torch.Tensor:
        """Return the next block's states of the flagged tokens, when those get `vector`."""
        states = self._later_states(self._inputs(items, vector))[0]
        return states[stacked([item.amounts for item in items], states) > 0]

    def _inputs(
        self, items: Sequence[NoisyExample], vector: torch.Tensor | None = None, teacher: bool = False
    ) -> DenoiserInputs:
        """Return the denoiser's inputs, and tell the hooks to add `vector` until the next call.

        It has to stay set after the forward pass, as gradient checkpointing runs the hooks again.
        """
        examples, noisy, times, amounts = zip(*items, strict=True)
        text = EncodedPrompts.concat([each.teacher if teacher else each.student for each in examples])
        text = text.to(self._device)
        self._adding = None if vector is None else (stacked(amounts, text.tokens), vector)
        return torch.stack(noisy).to(self._device), torch.stack(times).to(self._device), text
