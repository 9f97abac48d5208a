"""refine: the model, with its adapter off, teaches the adapter.

Asked for an offensive word, the student must predict what the teacher predicts for a neutral one.
Asked for a harmless word, it must predict what the teacher does.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from tqdm import trange

from ..adapters.base import Model
from ..adapters.errors import GlyphsafeError
from ..adapters.file import Layers
from .cache import PromptCache
from .examples import Example, Examples
from .lora import Lora
from .settings import Settings
from .states import States

WARM_UP = 0.03


def refine(
    model: Model, examples: Examples, cache: PromptCache, states: States, settings: Settings, seed: int
) -> Layers:
    rng, lora = random.Random(seed), Lora(model, settings.rank, seed)
    if settings.checkpointing:
        model.denoiser.enable_gradient_checkpointing()
    optimiser = torch.optim.AdamW(lora.parameters, settings.learning_rate, betas=(0.9, 0.99), foreach=True)
    offensive, keep = _shuffled(examples.offensive, rng), _shuffled(examples.keep, rng)
    sizes = torch.tensor([settings.offensive_batch, settings.keep_batch])
    weights = (torch.tensor([1, settings.keep_weight]) / sizes).repeat_interleave(sizes)

    def errors(batch: Sequence[Example]) -> torch.Tensor:
        noisy, times = states.draw((example.template for example in batch), rng)
        with torch.no_grad(), lora.off():
            teacher = model.predict(noisy, times, cache[(example.teacher_prompt for example in batch)])
        student = model.predict(noisy, times, cache[(example.prompt for example in batch)])
        return (student.float() - teacher.float()).square().flatten(1).mean(1)

    for step in (bar := trange(settings.steps, desc="Training", unit=" steps", mininterval=1)):
        batch = [*islice(offensive, settings.offensive_batch), *islice(keep, settings.keep_batch)]
        total = 0.0
        for start in range(0, len(batch), settings.micro_batch):
            part = slice(start, start + settings.micro_batch)
            loss = errors(batch[part]) @ weights[part].to(model.denoiser.device)
            loss.backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(lora.parameters, 1.0).isfinite():
            raise GlyphsafeError(f"The loss stopped being finite at step {step + 1}: lower --learning-rate.")
        progress = (step + 0.5) / settings.steps
        optimiser.param_groups[0]["lr"] = settings.learning_rate * min(progress / WARM_UP, 1 - progress)
        optimiser.step()
        optimiser.zero_grad()
        bar.set_postfix(loss=f"{total:.4f}", refresh=False)
    return lora.export()


def _shuffled(examples: Sequence[Example], rng: random.Random) -> Iterator[Example]:
    while True:
        yield from rng.sample(examples, len(examples))
