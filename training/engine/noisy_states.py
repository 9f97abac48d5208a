"""Record noisy inputs for training from the base's own sampling runs."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ...adapters.encoded_prompts import EncodedPrompts
from ...adapters.model import Model
from ...core.batches import chunks
from ..data.examples import Example
from .cache import Tensors
from .run import Run


def record_runs(model: Model, text: EncodedPrompts, seeds: Sequence[int]) -> Tensors:
    """Sample, and return the denoiser's inputs: `noisy` [n, steps, ...] and `times` [n, steps]."""
    noisy, times = [], []

    def record(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sample, time = model.family.denoiser_inputs(args, kwargs)
        # With guidance the batch is doubled, and both halves have the same pictures.
        noisy.append(sample[-len(seeds) :].to("cpu", copy=True))
        times.append(time.expand(len(sample))[-len(seeds) :].to("cpu", copy=True))

    with model.denoiser.register_forward_pre_hook(record, with_kwargs=True):
        model.sample(text, seeds, model.family.undecoded)
    return {"noisy": torch.stack(noisy, 1), "times": torch.stack(times, 1)}


class NoisyStates:
    """The noisy latents of a few sampling runs for each template, with the neutral word and harmless words.

    A run for every prompt would take a real model days. The template sets the scene, so all words in one
    template share its runs. Teacher and student always get the same latents.
    """

    def __init__(self, run: Run, sides: Sequence[Sequence[Example]], early: float) -> None:
        rng, self._early = random.Random(run.seed), early
        chosen = [e for side in sides for e in {e.template: e for e in side}.values()]
        jobs = chunks([(e.teacher_prompt, rng.getrandbits(32)) for e in chosen], run.settings.micro_batch)

        def record(job: Sequence[tuple[str, int]]) -> Tensors:
            prompts, seeds = zip(*job, strict=True)
            return record_runs(run.model, run.text(prompts), seeds)

        recorded = run.runtime.cached("Sampling the base", jobs, record)
        runs = (pair for part in recorded for pair in zip(part["noisy"], part["times"], strict=True))
        self._runs: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        for example, pair in zip(chosen, runs, strict=True):
            self._runs[example.template].append(pair)

    def draw(self, template: str, rng: random.Random) -> tuple[torch.Tensor, torch.Tensor]:
        noisy, times = rng.choice(self._runs[template])
        step = int(len(times) * rng.random() ** self._early)
        return noisy[step], times[step]
