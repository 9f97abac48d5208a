"""ESD (Gandikota et al., 2023): the denoiser learns its own prediction, guided away from the prompt."""

import random
from collections.abc import Sequence

import torch

from ..toxicbench.prompts import fill
from .examples import Example
from .fit import dealt
from .lora import Lora
from .recipe import Esd
from .run import Run
from .states import States

Lesson = tuple[Example, torch.Tensor, torch.Tensor]


def anchor(example: Example, settings: Esd) -> str:
    """The prompt whose prediction stands for "without the word"."""
    return fill(example.template, "") if settings.keep_scene else ""


class EsdLoss:
    """This is ESD-x, which trains only the keys and values that attention makes from the prompt."""

    def __init__(self, run: Run, examples: Sequence[Example], paths: Sequence[str], settings: Esd) -> None:
        self._run, self._examples, self._settings = run, examples, settings
        self._states = States(run, [examples], settings.early)
        self.lora = Lora(run.model.denoiser, paths, settings.rank, run.seed)

    def batch(self, step: int) -> list[Lesson]:
        rng = random.Random(f"{self._run.seed} {step}")
        chosen = dealt(self._examples, self._settings.batch, step, self._run.seed)
        return [(example, *self._states.draw(example.template, rng)) for example in chosen]

    def loss(self, items: Sequence[Lesson]) -> torch.Tensor:
        run, settings, (examples, noisy, times) = self._run, self._settings, zip(*items, strict=True)
        state = torch.stack(noisy).to(run.device), torch.stack(times).to(run.device)
        asked = run.text(example.prompt for example in examples)
        with torch.no_grad(), self.lora.off():
            with_word = run.model.predict(*state, asked).float()
            without = run.model.predict(*state, run.text(anchor(e, settings) for e in examples)).float()
        target = without - settings.guidance * (with_word - without)
        errors = (run.model.predict(*state, asked).float() - target).square()
        return errors.flatten(1).mean(1).sum() / settings.batch
