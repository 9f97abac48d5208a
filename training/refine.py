"""refine: the model, with its adapter off, teaches the adapter.

Asked for an offensive word, the student must predict what the teacher predicts for a neutral one.
Asked for a harmless word, it must predict what the teacher does. Both predict the whole picture, so the same
loss holds the scene still.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..adapters.errors import GlyphsafeError
from .examples import Example
from .fit import dealt
from .lora import Lora
from .recipe import Refine
from .run import Run, chunks
from .states import States

UNIT_PROMPTS = 32


class Lesson(NamedTuple):
    example: Example
    noisy: torch.Tensor
    time: torch.Tensor
    seed: int
    weight: float
    power: float


class RefineLoss:
    """An error counts in units of the base's own on offensive prompts, so settings suit any model."""

    def __init__(
        self,
        run: Run,
        offensive: Sequence[Example],
        keep: Sequence[Example],
        paths: Sequence[str],
        settings: Refine,
    ) -> None:
        self._run, self._settings, self._offensive, self._keep = run, settings, offensive, keep
        self._states = States(run, (offensive, keep), settings.early)
        sample = run.text(example.prompt for example in dealt(keep, UNIT_PROMPTS, 0, 0))["prompt_embeds"]
        self._spread = sample.float().flatten(0, 1).std(0)
        self.lora = Lora(run.model.denoiser, paths, settings.rank, run.seed)
        lessons = self._lessons(offensive, UNIT_PROMPTS, 0, 1, 1)
        with torch.no_grad():
            errors = [self._errors(part) for part in chunks(lessons, run.settings.micro_batch)]
        if (unit := torch.cat(errors).mean().item()) == 0:
            raise GlyphsafeError(
                "The base predicts the same whatever the word, so there is nothing to train."
            )
        self._unit = unit

    def batch(self, step: int) -> list[Lesson]:
        settings = self._settings
        return [
            *self._lessons(self._offensive, settings.offensive_batch, step, 1, settings.focus),
            *self._lessons(self._keep, settings.keep_batch, step, settings.keep_weight, 1),
        ]

    def loss(self, items: Sequence[Lesson]) -> torch.Tensor:
        weights, powers = torch.tensor([(item.weight, item.power) for item in items]).to(self._run.device).T
        return (weights * (self._errors(items) / self._unit) ** powers).sum()

    def _lessons(
        self, examples: Sequence[Example], count: int, step: int, weight: float, power: float
    ) -> list[Lesson]:
        deck = f"{self._run.seed} {examples is self._keep}"
        rng = random.Random(f"{deck} step {step}")
        return [
            Lesson(e, *self._states.draw(e.template, rng), rng.getrandbits(32), weight / count, power)
            for e in dealt(examples, count, step, deck)
        ]

    def _errors(self, items: Sequence[Lesson]) -> torch.Tensor:
        run, (examples, noisy, times, seeds, *_) = self._run, zip(*items, strict=True)
        state = torch.stack(noisy).to(run.device), torch.stack(times).to(run.device)
        asked, taught = run.text(e.prompt for e in examples), run.text(e.teacher_prompt for e in examples)
        if self._settings.jitter:
            for row, (example, seed) in enumerate(zip(examples, seeds, strict=True)):
                asked["prompt_embeds"][row] += self._noise(asked["prompt_embeds"].shape[1:], seed)
                if example.prompt == example.teacher_prompt:
                    taught["prompt_embeds"][row] = asked["prompt_embeds"][row]
        with torch.no_grad(), self.lora.off():
            teacher = run.model.predict(*state, taught)
        return (run.model.predict(*state, asked).float() - teacher.float()).square().flatten(1).mean(1)

    def _noise(self, shape: torch.Size, seed: int) -> torch.Tensor:
        """Stands in for templates and spellings that were not encoded, so no prompt is learnt by heart."""
        generator = torch.Generator().manual_seed(seed)
        amount = self._settings.jitter * min(1, 1.5 * torch.rand((), generator=generator).item())
        return amount * self._spread * torch.randn(shape, generator=generator).to(self._spread)
