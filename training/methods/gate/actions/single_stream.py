"""Train the action through the denoiser of a model whose text blocks have output norms, as Z-Image's do.

A norm follows every layer there, so the vector only marks a token, and cannot replace it. One neuron of the
second text block then doubles the mark, so that the later blocks' detectors read it with less leak. Those
blocks process the picture's tokens and the prompt's together.
"""

import random

import torch

from .....core.batches import chunks
from ..hooks import inputs_of
from ..whitened import constant_direction
from .action import SHARPNESS, THRESHOLD, UNIT_SIZE, Action, SecondNeurons
from .denoiser import VECTOR_RATE, DenoiserActionTrainer
from .detectors import fit_detector


class SingleStreamActionTrainer(DenoiserActionTrainer):
    neutral_share = 0.0  # the token keeps its own state anyway
    _second: SecondNeurons | None = None

    def _hooked(self) -> list[str]:
        assert self._host.layers.text_blocks
        self._layer = self._host.layers.text_blocks.feed_forward
        return [*super()._hooked(), self._layer.first, self._layer.second]

    def _before_detectors(self) -> None:
        paths, rng = [self._layer.first], random.Random(self._seed)
        parts = chunks([self._noisy(each, rng, 1, 0) for each in self._examples], self._micro_batch)
        ordinary = torch.cat(
            [inputs_of(self._denoiser, paths, self._inputs(part))[0].flatten(0, 1).cpu() for part in parts]
        )
        row, leak = fit_detector(ordinary.T @ ordinary / len(ordinary), *self._marked(paths))
        axes = torch.linalg.eigh(torch.cov(ordinary.T).double())
        one = constant_direction(ordinary.mean(0).double(), *axes).float().to(self._device)
        mark = row * min(1 / leak, 2 * THRESHOLD)  # so that the threshold lies halfway, if there is room
        self._second = SecondNeurons(mark.to(self._device), one, one[None], torch.zeros(()))
        self._second_learnt = torch.zeros_like(self._direction)

    def _neurons(self) -> SecondNeurons:
        assert self._second
        direction = self._direction + VECTOR_RATE * self._second_learnt
        size = UNIT_SIZE * self._stds[self._layer.second] / SHARPNESS
        return self._second._replace(outputs=(size * direction / direction.std())[:, None])

    def _parameters(self) -> list[torch.Tensor]:
        return [*super()._parameters(), self._second_learnt]

    def _finished(self) -> Action:
        (marked,) = self._marked([self._layer.first])
        return super()._finished()._replace(second=self._neurons()._replace(marked=marked))

    def _change(self, path: str, states: torch.Tensor) -> torch.Tensor | None:
        if path == self._layer.first:
            self._second_inputs = states.float()
        elif path == self._layer.second and self._second and self._amounts is not None:
            return self._neurons().output(self._second_inputs)
        return super()._change(path, states)
