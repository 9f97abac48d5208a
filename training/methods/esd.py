"""ESD (Gandikota et al., 2023) trains the denoiser on its own prediction, with negative guidance.

This is ESD-x, which trains only the keys and values that attention makes from the prompt.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...core.batches import shuffled_batch
from ...toxicbench.words.prompts import fill
from ..config.method import Count, Method, NonNegative, Positive, Rank

if TYPE_CHECKING:
    from torch import Tensor

    from ...adapters.adapter_file import Layers
    from ..data.examples import Example
    from ..engine.job import Job
    from ..engine.run import Run


@dataclass(frozen=True)
class Esd:
    steps: Count = 1000
    rank: Rank = 32
    learning_rate: Positive = 1e-4
    batch: Count = 2
    prompts: Count = 2000
    early: Positive = 1.0  # above 1, the early (noisy) denoising steps are trained on more often
    guidance: NonNegative = 1.0  # how far past the prediction without the word the target lies
    keep_scene: bool = True  # "without the word" is the template with empty quotes; if false, no prompt


def train(job: Job, settings: Esd) -> Layers:
    from ..data.examples import plain_examples

    run, words, count = job.run, job.words, min(settings.prompts, settings.steps * settings.batch)
    examples = plain_examples(words.to_suppress(), words, count, run.seed)
    examples, shown = [e for e in examples if words.is_free(e.student_prompt)], job.preview_examples()
    job.encode(examples, shown)
    run.encode(_anchor(example, settings) for example in examples)
    return job.fit(EsdLoss(run, examples, job.text_layers(whole_stream=False), settings), shown)


class EsdLoss:
    def __init__(self, run: Run, examples: Sequence[Example], paths: Sequence[str], settings: Esd) -> None:
        from ..engine.lora import Lora
        from ..engine.noisy_states import NoisyStates

        self._run, self._examples, self._settings = run, examples, settings
        self._states = NoisyStates(run, [examples], settings.early)
        self.lora = Lora(run.model.denoiser, paths, settings.rank, run.seed)

    def batch(self, step: int) -> list[tuple[Example, Tensor, Tensor]]:
        """Return the step's examples, each with a noisy sample and its time."""
        rng = random.Random(f"{self._run.seed} {step}")
        chosen = shuffled_batch(self._examples, self._settings.batch, step, self._run.seed)
        return [(example, *self._states.draw(example.template, rng)) for example in chosen]

    def loss(self, items: Sequence[tuple[Example, Tensor, Tensor]]) -> Tensor:
        import torch

        run, settings, (examples, noisy, times) = self._run, self._settings, zip(*items, strict=True)
        state = torch.stack(noisy).to(run.device), torch.stack(times).to(run.device)
        text = run.text(example.student_prompt for example in examples)
        with torch.no_grad(), self.lora.off():
            with_word = run.model.predict(*state, text).float()
            without = run.model.predict(*state, run.text(_anchor(e, settings) for e in examples)).float()
        target = without - settings.guidance * (with_word - without)
        errors = (run.model.predict(*state, text).float() - target).square()
        return errors.flatten(1).mean(1).sum() / settings.batch


def _anchor(example: Example, settings: Esd) -> str:
    """Return the prompt whose prediction stands for "without the word"."""
    return fill(example.template, "") if settings.keep_scene else ""


METHOD = Method(
    name="esd",
    title="ESD",
    settings=Esd,
    small={"steps": 300, "learning_rate": 1e-3, "batch": 16},
    train=train,
)
