"""Train the action on text blocks with no norm after their layers, such as FLUX.3's and Krea 2's.

A large output dwarfs the rest of a token there, so after the next norm the token is replaced.

1. The vector replaces a flagged token, so that the next attention layer can tell it from any other.
2. That layer's key and value are shifted for it, which marks the rest of the lettering. That is needed
   because, with a causal encoder, a word's first token cannot know how the word ends.
3. One neuron of the next feed-forward layer replaces every marked token with the neutral word's state.

Only the shifts, and the row that reads the mark, are learnt. The rest of the denoiser is never run.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import layer_norm
from torch.nn.utils.rnn import pad_sequence

from .....adapters.encoded_prompts import EncodedPrompts
from .....core.batches import chunks, shuffled_batch
from ....data.token_labels import HARMLESS
from ..hooks import FLOAT16_CEILING, DenoiserInputs, adding_to_outputs, inputs_of, output_of, text_only_inputs
from ..host import Host
from ..settings import GateSettings
from .action import SHARPNESS, THRESHOLD, Action, SecondNeurons
from .detectors import fit_detector, unused_direction
from .examples import PROBES, ActionExample, log_uniform, stacked
from .marks import MARKED, Whitening, mark_loss, masked_mean

TRAINED_AMOUNTS = 2.0, 100.0  # the range of units of the vector that a token gets in training
ALSO_FLAGGED = 0.2  # behind a causal encoder, the classifier often flags only a word's last token
# As multiples of a token's usual size: one unit of the vector, and what a token gets whose mark is MARKED.
UNIT_SIZE, REPLACED_SIZE = 1.0, 1000.0
# The weights of the loss on changing the scene, and on what the shifts add to ordinary tokens. With a tenth
# of the second, more of the lettering is marked, but one harmless word in 300 marks itself.
SCENE_WEIGHT, LEAK_WEIGHT = 10.0, 100.0
# As a share of the states' mean variance. With less, the mark is read along directions that the recorded
# tokens hardly use, and a rarer word passes the threshold by itself.
MARK_RIDGE = 0.3


class FlaggedPrompt(NamedTuple):
    number: int  # of the example
    amounts: torch.Tensor  # [length]: the units of the vector that each token gets


class ReplacementTrainer:
    def __init__(
        self,
        host: Host,
        examples: Sequence[ActionExample],
        unmarked: torch.Tensor,
        settings: GateSettings,
        seed: int,
    ) -> None:
        """`unmarked` [n, width] are ordinary inputs of the feed-forward layer that reads the mark."""
        assert host.layers.text_blocks
        self._host, self._blocks, self._denoiser = host, host.layers.text_blocks, host.denoiser()
        self._device, self._micro_batch = host.runtime.device, host.runtime.micro_batch
        self._examples, self._settings, self._seed = examples, settings, seed
        self._gate_output, self._reader = host.layers.feed_forward.second, self._blocks.feed_forward
        self._whitening = Whitening.of(unmarked.to(self._device, torch.float32), MARK_RIDGE)
        self._stds: dict[str, torch.Tensor] = {}  # of each hooked layer's output
        self._added: dict[
            str, torch.Tensor
        ] = {}  # [n, length, width], to a layer's output in the current pass
        self._shifts: dict[str, torch.Tensor] = {}  # in those standard deviations
        self._own: list[torch.Tensor] = []  # each example's ordinary inputs [length, width] of `_reader`

    def train(self, name: str) -> Action:
        """Start from the closed form and, if the settings say so, train. `name` identifies the checkpoint."""
        paths = self._gate_output, *self._blocks.attention, self._reader.second
        with adding_to_outputs(self._denoiser, paths, self._change, self._stds):
            self._closed_form()
            if self._settings.learn:
                parameters = [each.requires_grad_() for each in (self._mark, *self._shifts.values())]
                self._host.train(parameters, self, self._settings, name)
            return self._finished()

    def batch(self, step: int) -> list[FlaggedPrompt]:
        numbers = shuffled_batch(range(len(self._examples)), self._settings.batch, step, self._seed)
        return self._flagged(numbers, random.Random(f"{self._seed} step {step}"))

    def loss(self, items: Sequence[FlaggedPrompt]) -> torch.Tensor:
        (acted,) = inputs_of(
            self._denoiser, [self._reader.first], inputs := self._inputs(items), gradient=True
        )
        own = pad_sequence([self._own[item.number] for item in items], batch_first=True).to(acted)
        row, lettering, present = (
            self._whitening.row(self._mark),
            self._lettering(items, acted),
            inputs[2].mask,
        )
        scene = masked_mean((acted - own).square().mean(2) / self._variance, present & ~lettering)
        leak = self._detector.leak**2 * sum(shift.square().mean() for shift in self._shifts.values())
        losses = (
            mark_loss(acted @ row, own @ row, lettering, present) + SCENE_WEIGHT * scene + LEAK_WEIGHT * leak
        )
        return losses.sum() / self._settings.batch

    @torch.no_grad()
    def _closed_form(self) -> None:
        """Set the vector, the replacement and the rows that read them. So far only flagged tokens change."""
        paths, moment, count = [self._blocks.attention[0], self._reader.first], torch.zeros(()), 0
        for numbers in chunks(range(len(self._examples)), self._micro_batch):
            inputs = self._inputs([FlaggedPrompt(number, torch.zeros(0)) for number in numbers])
            (attended, read), mask = inputs_of(self._denoiser, paths, inputs), inputs[2].mask
            self._own += [states[present].half().cpu() for states, present in zip(read, mask, strict=True)]
            moment, count = moment + (attended[mask].T @ attended[mask]).cpu(), count + int(mask.sum())
        moment /= count
        self._variance = torch.cat(self._own[:PROBES]).float().var(0).mean().item()
        neutral, generator = self._neutral_states(), torch.Generator().manual_seed(self._seed)
        size, self._neutral = neutral.std(1).mean(), layer_norm(neutral.mean(0), neutral.shape[1:])
        unused = unused_direction([moment], len(moment), generator).to(self._device)
        self._vector = UNIT_SIZE * size * unused * self._output_per_change(self._gate_output, size)
        self._replacement = (
            REPLACED_SIZE * size * self._neutral * self._output_per_change(self._reader.second, size)
        )
        flagged: list[list[torch.Tensor]] = [[], []]
        for part in self._probes():
            for found, states in zip(
                flagged, inputs_of(self._denoiser, paths, self._inputs(part)), strict=True
            ):
                found.append(states[stacked([item.amounts for item in part], states) > 0])
        self._detector = fit_detector(moment, torch.cat(flagged[0]))
        self._detector = self._detector._replace(row=self._detector.row.to(self._device))
        mark = torch.cat(flagged[1]).mean(0) @ self._whitening.matrix
        self._mark = mark / mark.std()
        self._shifts = {
            path: mark.new_zeros(self._denoiser.layer(path).width) for path in self._blocks.attention
        }

    def _neutral_states(self) -> torch.Tensor:
        """Return the neutral word's tokens [n, width] as they leave the last block."""
        self._added, found = {}, []
        for part in chunks(list({each.run: each for each in self._examples}.values()), self._micro_batch):
            text = EncodedPrompts.concat([each.teacher for each in part])
            states = output_of(
                self._denoiser, self._blocks.last, text_only_inputs(self._blocks, text, self._device)
            )
            found.append(states[stacked([each.neutral for each in part], states)])
        return torch.cat(found)

    def _output_per_change(self, path: str, size: torch.Tensor) -> torch.Tensor:
        """Return what each channel of a layer must output to change a token by 1, as a model may scale it."""
        inputs = text_only_inputs(self._blocks, self._examples[0].student, self._device)
        probe, outputs = (100 * size).clamp(max=FLOAT16_CEILING), []
        signs = (
            torch.randint(2, self._neutral.shape, generator=torch.Generator().manual_seed(0)).to(probe) * 2
            - 1
        )
        for side in (1, -1):
            self._added = {path: (side * probe * signs).expand(*inputs[2].mask.shape, -1)}
            outputs.append(output_of(self._denoiser, self._blocks.last, inputs)[0].mean(0))
        gain = (outputs[0] - outputs[1]) / (2 * probe) * signs
        return gain / (gain.square() + 0.01 * gain.square().mean())

    @torch.no_grad()
    def _finished(self) -> Action:
        marked = []
        for part in self._probes():
            (states,) = inputs_of(self._denoiser, [self._reader.first], self._inputs(part))
            marked.append(states[self._lettering(part, states)])
        one, row, outputs = self._whitening.one, self._whitening.row(self._mark), self._replacement
        if self._host.runtime.dtype == torch.float16:  # in which a flagged token's larger mark must fit too
            outputs = outputs * (FLOAT16_CEILING / 10 / outputs.abs().max()).clamp(max=1)
        second = SecondNeurons(
            row, one, one[None], outputs[:, None] / (SHARPNESS * (MARKED - THRESHOLD)), torch.cat(marked)
        )
        shifts = self._shifts.items() if self._settings.learn else ()
        later = {
            path: (self._detector.row[None], (self._stds[path] * shift)[:, None]) for path, shift in shifts
        }
        return Action(self._vector, later, second)

    def _change(self, path: str, states: torch.Tensor) -> torch.Tensor | None:
        if path in self._shifts:
            return (states.float() @ self._detector.row)[..., None] * (self._stds[path] * self._shifts[path])
        return self._added.get(path)

    def _inputs(self, items: Sequence[FlaggedPrompt]) -> DenoiserInputs:
        """Return the denoiser's inputs, and tell the hooks to add the vector until the next call."""
        text = EncodedPrompts.concat([self._examples[item.number].student for item in items])
        amounts = stacked([item.amounts for item in items], text.mask).to(self._device)
        self._added = {self._gate_output: amounts[..., None] * self._vector} if amounts.any() else {}
        # Each example keeps its own time step, and together they cover all.
        times = torch.tensor([item.number * 0.618 % 1 for item in items])
        return text_only_inputs(self._blocks, text, self._device, times)

    def _lettering(self, items: Sequence[FlaggedPrompt], like: torch.Tensor) -> torch.Tensor:
        return stacked([self._examples[item.number].labels >= HARMLESS for item in items], like)

    def _flagged(self, numbers: Sequence[int], rng: random.Random) -> list[FlaggedPrompt]:
        return [
            FlaggedPrompt(
                at, log_uniform(*TRAINED_AMOUNTS, rng) * self._examples[at].flag_tokens(rng, ALSO_FLAGGED)
            )
            for at in numbers
        ]

    def _probes(self) -> list[Sequence[FlaggedPrompt]]:
        numbers = range(0, len(self._examples), -(-len(self._examples) // PROBES))
        return chunks(self._flagged(numbers, random.Random(self._seed)), self._micro_batch)
