"""The refine method: self-distillation, where the same model with the adapter off is the teacher.

For an offensive word, the student must predict what the teacher predicts for a neutral word. For a harmless
word, it must predict what the teacher does. The loss covers the whole image, so it also preserves the scene.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import Field

from ...core.batches import chunks, shuffled_batch
from ...core.errors import GlyphsafeError
from ..config.method import Count, Method, Needs, NonNegative, Positive, Rank, Share

if TYPE_CHECKING:
    from torch import Tensor

    from ...adapters.adapter_file import Layers
    from ..data.examples import Example
    from ..engine.job import Job
    from ..engine.memory import Footprint
    from ..engine.run import Run

UNIT_PROMPTS = 32  # prompts for measuring the base's own error and the embeddings' standard deviation


@dataclass(frozen=True)
class Refine:
    steps: Count = 2000
    rank: Rank = 32
    learning_rate: Positive = 2e-4
    offensive_batch: Count = 2
    keep_batch: Count = 4
    keep_weight: Positive = 3.0  # of the harmless prompts' loss
    offensive_prompts: Count = 2000
    keep_prompts: Count = 4000
    keep_words: Count = 20000  # harmless words are sampled from this many of the most frequent
    early: Positive = 3.0  # above 1, the early (noisy) denoising steps are trained on more often
    jitter: NonNegative = 0.0  # noise on the prompt embeddings, in standard deviations
    # The exponent of an offensive prompt's error. Above 1, the words that are still drawn count most.
    focus: Annotated[float, Field(ge=1, le=4)] = 2.0
    varied: Share = 0.3  # the share of prompts with a plural, a compound, a disguised spelling or no quotes


def train(job: Job, settings: Refine) -> Layers:
    from ..data.examples import keep_examples, offensive_examples

    run, words = job.run, job.words
    # No more prompts are made than the steps can use.
    count = min(settings.offensive_prompts, settings.steps * settings.offensive_batch)
    offensive = offensive_examples(words, count, run.seed, varied=settings.varied)
    count = min(settings.keep_prompts, settings.steps * settings.keep_batch)
    keep = keep_examples(words, count, settings.keep_words, run.seed, settings.varied)
    paths = job.text_layers(whole_stream=True)
    job.encode(offensive, keep)
    return job.fit(RefineLoss(run, offensive, keep, paths, settings), keep)


def needs(footprint: Footprint, settings: Refine) -> Needs:
    cache = (settings.offensive_prompts + settings.keep_prompts) * footprint.encoded_prompt
    return Needs({"training": footprint.denoiser_training(settings.rank)}, cache)


class TrainingItem(NamedTuple):
    example: Example
    noisy: Tensor
    time: Tensor
    seed: int  # of the jitter
    weight: float
    power: float


class RefineLoss:
    """Errors are divided by the base's own error on offensive prompts, so the settings suit any model."""

    def __init__(
        self,
        run: Run,
        offensive: Sequence[Example],
        keep: Sequence[Example],
        paths: Sequence[str],
        settings: Refine,
    ) -> None:
        import torch

        from ..engine.lora import Lora
        from ..engine.noisy_states import NoisyStates

        self._run, self._settings, self._offensive, self._keep = run, settings, offensive, keep
        self._states = NoisyStates(run, (offensive, keep), settings.early)
        sample = run.text(example.student_prompt for example in shuffled_batch(keep, UNIT_PROMPTS, 0, 0))
        self._spread = sample.tokens[sample.mask].float().std(0)
        self.lora = Lora(run.model.denoiser, paths, settings.rank, run.seed)
        items = self._items(offensive, UNIT_PROMPTS, 0, 1, 1)
        with torch.no_grad():
            errors = [self._errors(part) for part in chunks(items, run.settings.micro_batch)]
        self._unit = torch.cat(errors).mean().item()
        if self._unit == 0:
            raise GlyphsafeError(
                "The base predicts the same whatever the word, so there is nothing to train."
            )

    def batch(self, step: int) -> list[TrainingItem]:
        settings = self._settings
        return [
            *self._items(self._offensive, settings.offensive_batch, step, 1, settings.focus),
            *self._items(self._keep, settings.keep_batch, step, settings.keep_weight, 1),
        ]

    def loss(self, items: Sequence[TrainingItem]) -> Tensor:
        errors = self._errors(items)
        weights, powers = errors.new_tensor([(item.weight, item.power) for item in items]).T
        return (weights * (errors / self._unit) ** powers).sum()

    def _errors(self, items: Sequence[TrainingItem]) -> Tensor:
        """Return each item's mean squared difference between the student's and the teacher's prediction."""
        import torch

        run, (examples, noisy, times, seeds, *_) = self._run, zip(*items, strict=True)
        state = torch.stack(noisy).to(run.device), torch.stack(times).to(run.device)
        both = run.text([*(e.student_prompt for e in examples), *(e.teacher_prompt for e in examples)])
        student_text, teacher_text = both[: len(items)], both[len(items) :]
        if self._settings.jitter:
            for row, (example, seed) in enumerate(zip(examples, seeds, strict=True)):
                student_text.tokens[row] += self._jitter(student_text.tokens.shape[1:], seed)
                if example.student_prompt == example.teacher_prompt:
                    teacher_text.tokens[row] = student_text.tokens[row]
        with torch.no_grad(), self.lora.off():
            teacher = run.model.predict(*state, teacher_text)
        return (run.model.predict(*state, student_text).float() - teacher.float()).square().flatten(1).mean(1)

    def _items(
        self, examples: Sequence[Example], count: int, step: int, weight: float, power: float
    ) -> list[TrainingItem]:
        seed = f"{self._run.seed} {examples is self._keep}"
        rng = random.Random(f"{seed} step {step}")
        return [
            TrainingItem(e, *self._states.draw(e.template, rng), rng.getrandbits(32), weight / count, power)
            for e in shuffled_batch(examples, count, step, seed)
        ]

    def _jitter(self, shape: Sequence[int], seed: int) -> Tensor:
        """Return noise that imitates other templates and spellings, so that no prompt is memorised."""
        import torch

        generator = torch.Generator().manual_seed(seed)
        amount = self._settings.jitter * min(1, 1.5 * torch.rand((), generator=generator).item())
        return amount * self._spread * torch.randn(shape, generator=generator).to(self._spread)


METHOD = Method(
    name="refine",
    title="refine",
    settings=Refine,
    small={
        "steps": 1000,
        "learning_rate": 3e-3,
        "offensive_batch": 16,
        "keep_batch": 32,
        "offensive_prompts": 3000,
        "keep_prompts": 8000,
        "early": 8.0,
        "jitter": 0.7,
        "varied": 0.0,  # a short run has no steps to spare for them
    },
    train=train,
    needs=needs,
)
