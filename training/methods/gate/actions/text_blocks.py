"""Train the action on two text blocks with output norms, such as Z-Image's, if the rest cannot be loaded.

A norm follows every layer there, so no single vector can replace a token. The action has three parts:

1. The vector takes the place of the first feed-forward layer's output, which marks the token.
2. The second block's attention spreads the mark to the rest of the lettering. That is needed because, with a
   causal encoder, a word's first token cannot know how the word ends.
3. Some neurons of the second feed-forward layer activate only where the mark is above a threshold. They
   cancel as much as they can of the token's own state, which garbles the word.

Only these two blocks are run. The target is their output for the same prompt with the neutral word.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from .....adapters.encoded_prompts import EncodedPrompts
from .....core.batches import chunks, shuffled_batch
from ....data.token_labels import HARMLESS
from ..hooks import DenoiserInputs, adding_to_outputs, inputs_of, output_of, text_block_mask, text_only_inputs
from ..host import Host
from ..settings import GateSettings
from .action import SHARPNESS, UNIT_SIZE, Action, SecondNeurons
from .examples import PROBES, ActionExample, log_uniform, stacked
from .marks import MARKED, Whitening, mark_loss, masked_mean

TRAINED_AMOUNTS = 1.0, 30.0  # the range of units of the vector that a token gets in training
ALSO_FLAGGED = 0.2  # behind a causal encoder, the classifier often flags only a word's last token
REGRESSION_RIDGE = 0.1  # as a share of the states' mean variance
# The norms leave too little room to reach the teacher, and what is left of a word stays legible. So the
# target lies beyond the teacher, by this many times the token's distance from the mean of all words' tokens.
OVERSHOOT = 4.0
# The weights of the loss on the scene, on unflagged prompts, and on the mark. The lettering's is 1.
SCENE_WEIGHT, KEEP_WEIGHT, MARK_WEIGHT = 2.0, 1000.0, 1.0


class TextBlockWeights(NamedTuple):
    vector: torch.Tensor  # [width]: one unit of what the first feed-forward layer outputs
    detector: torch.Tensor  # [width]: reads the mark at the second block's attention
    shifts: torch.Tensor  # [2, width]: added to a marked token's key and value
    second: SecondNeurons  # which cancel a token


class FlaggedExample(NamedTuple):
    example: ActionExample
    amounts: torch.Tensor  # [length]: the units of the vector that each token gets


class TextBlockActionTrainer:
    def __init__(
        self, host: Host, examples: Sequence[ActionExample], settings: GateSettings, seed: int
    ) -> None:
        assert host.layers.text_blocks and host.layers.text_blocks.norms
        self._norms = host.layers.text_blocks.norms
        self._host, self._blocks, self._denoiser = host, host.layers.text_blocks, host.denoiser()
        self._device, self._micro_batch = host.runtime.device, host.runtime.micro_batch
        self._examples, self._settings, self._seed = examples, settings, seed
        self._gate_output = host.layers.feed_forward.second
        self._stds: dict[str, torch.Tensor] = {}  # of each hooked layer's output
        self._adding: tuple[torch.Tensor, TextBlockWeights] | None = None  # with amounts [n, length]
        self._marks = self._second_inputs = torch.empty(0)  # at the second feed-forward, in the last pass

    def train(self, name: str) -> Action:
        """Start from the closed form and, if the settings say so, train. `name` identifies the checkpoint."""
        blocks = self._blocks
        paths = self._gate_output, *blocks.attention, blocks.feed_forward.first, blocks.feed_forward.second
        with adding_to_outputs(self._denoiser, paths, self._change, self._stds):
            self._closed_form()
            if self._settings.learn:
                parameters = [each.requires_grad_() for each in self._parameters]
                self._host.train(parameters, self, self._settings, name)
            with torch.no_grad():
                self._ignore_fixed_states()
                (vector, detector, shifts, second), (marked, left) = self._weights(), self._measure()
                later = zip(blocks.attention, ((detector[None], it[:, None]) for it in shifts), strict=True)
                second = second._replace(marked=marked)
                return Action(vector, dict(later), second, left, self._directions(detector))

    def batch(self, step: int) -> list[FlaggedExample]:
        examples = shuffled_batch(self._examples, self._settings.batch, step, self._seed)
        return _flagged(examples, random.Random(f"{self._seed} step {step}"))

    def loss(self, items: Sequence[FlaggedExample]) -> torch.Tensor:
        own, target, lettering = self._targets([item.example for item in items])
        text = EncodedPrompts.concat([item.example.student for item in items])
        present = text_block_mask(self._blocks, text).to(own.device)
        target = self._overshot(own, target).where(lettering[..., None], target)
        # Flagged and unflagged rows share one forward pass. Gradient checkpointing runs the hooks again in
        # the backward pass, and with two passes they would see the amounts of the last one.
        unflagged = [item._replace(amounts=0 * item.amounts) for item in items]
        acted, idle = self._output([*items, *unflagged]).chunk(2)
        acted_marks, idle_marks = self._marks.chunk(2)
        errors = (acted - target).square().mean(2) / self._error_unit
        marks = mark_loss(acted_marks, idle_marks, lettering, present)
        leak = masked_mean((idle - own).square().mean(2) / self._error_unit, present)
        losses = masked_mean(errors, lettering) + SCENE_WEIGHT * masked_mean(errors, present & ~lettering)
        return (losses + KEEP_WEIGHT * leak + MARK_WEIGHT * marks).sum() / self._settings.batch

    @torch.no_grad()
    def _closed_form(self) -> None:
        """Set the starting parameters. With these, only the flagged tokens themselves are changed."""
        ordinary: list[list[torch.Tensor]] = [[], []]
        owns, targets, inputs = [], [], []
        for part in chunks(self._examples, self._micro_batch):
            text = EncodedPrompts.concat([example.student for example in part])
            own, target, lettering = self._targets(part)
            both = self._states(text_only_inputs(self._blocks, text, self._device))
            for found, states in zip(ordinary, both, strict=True):
                found.append(states[text_block_mask(self._blocks, text)])
            owns.append(own[lettering])
            targets.append(target[lettering])
            inputs.append(both[1][lettering])
        self._whitenings = [Whitening.of(torch.cat(found)) for found in ordinary]
        self._centre = (own := torch.cat(owns)).mean(0)
        step = self._overshot(own, torch.cat(targets)) - own
        self._error_unit, width = step.square().mean(), step.shape[1]
        vector = torch.randn(width, generator=torch.Generator().manual_seed(self._seed)).to(step)
        layer = self._denoiser.layer(self._blocks.feed_forward.second).module
        neurons = max(2, min(self._settings.erasing, layer.in_features // 4))
        parameters = (
            vector + step.mean(0) / step.mean(0).std(),
            *step.new_ones(2, width),
            step.new_zeros(2, self._denoiser.layer(self._blocks.attention[0]).width),
            *_regression(torch.cat(inputs) @ self._whitenings[1].matrix, step, neurons),
        )
        self._parameters = [each.contiguous().clone() for each in parameters]
        self._aim_detectors()

    def _aim_detectors(self) -> None:
        """Point both rows that read the mark in the direction in which flagged tokens stand out most."""
        flagged: list[list[torch.Tensor]] = [[], []]
        for part in self._probes():
            for found, states in zip(flagged, self._states(self._inputs(part)), strict=True):
                found.append(states[stacked([item.amounts for item in part], states) > 0])
        for row, found, whitening in zip(self._parameters[1:3], flagged, self._whitenings, strict=True):
            row.copy_(torch.cat(found).mean(0) @ whitening.matrix)
            row /= row.std()

    def _ignore_fixed_states(self) -> None:
        """Make the attention's detector blind to the embedder's bias and the padding token.

        second_block.py clears the detector's direction in ordinary tokens, but no LoRA can change these.
        """
        self._adding, detector = None, self._parameters[1]
        blank = EncodedPrompts.unmasked(torch.zeros_like(self._examples[0].student.tokens[:1, :1]))
        inputs = text_only_inputs(self._blocks, blank, self._device)
        (states,) = inputs_of(self._denoiser, [self._norms.first], inputs)
        fixed = (states[0, :2] * self._gains(self._norms.attention_norm)) @ self._whitenings[0].matrix
        detector -= torch.linalg.pinv(fixed.cpu()).to(fixed) @ (fixed @ detector)

    def _directions(self, detector: torch.Tensor) -> torch.Tensor:
        stream = detector * self._gains(self._norms.attention_norm)
        return torch.stack([stream * (self._gains(norm) if norm else 1) for _, norm in self._norms.writers])

    def _gains(self, norm: str) -> torch.Tensor:
        return self._denoiser.layer(norm).module.weight.detach().to(self._device, torch.float32)

    def _measure(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the action's `marked` and `left`."""
        before, after, marked = [], [], []
        for part in self._probes():
            own, _, lettering = self._targets([item.example for item in part])
            before.append(own[lettering])
            after.append(self._output(part)[lettering])
            marked.append(self._second_inputs[lettering])
        own, changed = (states - states.mean(0) for states in map(torch.cat, (before, after)))
        return torch.cat(marked), (own * changed).sum() / own.square().sum()

    def _weights(self) -> TextBlockWeights:
        vector, detector, mark, shifts, values, outputs = self._parameters
        attention, feed_forward = self._whitenings
        stds = torch.stack([self._stds[path] for path in self._blocks.attention])
        size = (
            UNIT_SIZE * self._stds[self._blocks.feed_forward.second] / SHARPNESS / math.sqrt(len(values) + 1)
        )
        values = torch.cat([feed_forward.one[None], values @ feed_forward.matrix.T / math.sqrt(len(vector))])
        return TextBlockWeights(
            vector=UNIT_SIZE * self._stds[self._gate_output] * vector / vector.std(),
            detector=attention.row(detector) / MARKED,
            shifts=stds[:, None] * shifts,
            second=SecondNeurons(feed_forward.row(mark), feed_forward.one, values, size * outputs),
        )

    def _probes(self) -> list[Sequence[FlaggedExample]]:
        return chunks(_flagged(self._examples[:PROBES], random.Random(self._seed)), self._micro_batch)

    def _overshot(self, own: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return target - OVERSHOOT * (own - self._centre)

    @torch.no_grad()
    def _targets(self, examples: Sequence[ActionExample]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the base's output for the student's prompts, the target, and the lettering's mask."""
        self._adding = None
        own, teacher = (
            output_of(self._denoiser, self._blocks.last, text_only_inputs(self._blocks, text, self._device))
            for text in map(
                EncodedPrompts.concat, zip(*((e.student, e.teacher) for e in examples), strict=True)
            )
        )
        target, lettering = own.clone(), torch.zeros(own.shape[:2], dtype=torch.bool, device=own.device)
        for row, example in enumerate(examples):
            asked, neutral = (example.labels >= HARMLESS).nonzero()[:, 0], example.neutral.nonzero()[:, 0]
            start, end, rest = int(asked[0]), int(asked[-1]) + 1, int(neutral[-1]) + 1
            lettering[row, start:end], target[row, start:end] = True, teacher[row, neutral].mean(0)
            after = min(int(example.student.mask.sum()) - end, int(example.teacher.mask.sum()) - rest)
            target[row, end : end + after] = teacher[row, rest : rest + after]
        return own, target, lettering

    def _states(self, inputs: DenoiserInputs) -> list[torch.Tensor]:
        """Return the inputs of the second block's attention, and of its feed-forward layer."""
        return inputs_of(self._denoiser, [self._blocks.attention[0], self._blocks.feed_forward.first], inputs)

    def _output(self, items: Sequence[FlaggedExample]) -> torch.Tensor:
        return output_of(self._denoiser, self._blocks.last, self._inputs(items))

    def _inputs(self, items: Sequence[FlaggedExample]) -> DenoiserInputs:
        """Return the denoiser's inputs, and tell the hooks to apply the action until the next call."""
        text = EncodedPrompts.concat([item.example.student for item in items])
        amounts = stacked([item.amounts for item in items], text_block_mask(self._blocks, text))
        self._adding = amounts.to(self._device), self._weights()
        return text_only_inputs(self._blocks, text, self._device)

    def _change(self, path: str, states: torch.Tensor) -> torch.Tensor | None:
        if not self._adding:
            return None
        (amounts, weights), states = self._adding, states.float()
        if path == self._blocks.feed_forward.first:
            self._second_inputs, self._marks = states, (states @ weights.second.mark).float()
            return None
        if path == self._gate_output:
            return amounts[..., None] * weights.vector
        if path in self._blocks.attention:
            return (states @ weights.detector)[..., None] * weights.shifts[self._blocks.attention.index(path)]
        return weights.second.output(self._second_inputs)


def _flagged(examples: Sequence[ActionExample], rng: random.Random) -> list[FlaggedExample]:
    return [
        FlaggedExample(each, log_uniform(*TRAINED_AMOUNTS, rng) * each.flag_tokens(rng, ALSO_FLAGGED))
        for each in examples
    ]


def _regression(states: torch.Tensor, steps: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit `steps` by their mean and a low-rank map of whitened `states`. Return neurons' values and outputs.

    The first of the `count` neurons outputs the mean, and needs no value. Both results are scaled to a
    standard deviation near 1.
    """
    width, mean = steps.shape[1], steps.mean(0)
    moment = states.T @ states / len(states) + REGRESSION_RIDGE * torch.eye(width, device=steps.device)
    fit = torch.linalg.solve(moment.cpu(), (states.T @ (steps - mean) / len(steps)).cpu()).to(steps)
    axes = torch.linalg.svd((states @ fit).cpu(), full_matrices=False).Vh[: count - 1].to(steps)
    axes = pad(axes, (0, 0, 0, count - 1 - len(axes)))
    sizes = (states @ fit @ axes.T).std(0).clamp(min=1e-6)
    outputs = torch.cat([mean[:, None], axes.T * sizes], 1) / steps.std()
    return (fit @ axes.T / sizes).T * math.sqrt(width), outputs * math.sqrt(count)
