"""Noisy inputs, recorded from the base's own sampling runs."""

import random
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from tqdm import tqdm

from ..adapters.base import Model
from ..adapters.families.family import Conditioning
from .cache import PromptCache
from .examples import Examples
from .settings import Settings

# What the denoiser was given at each step: noisy [steps, ...] and times [steps].
Run = tuple[torch.Tensor, torch.Tensor]


def record_runs(model: Model, text: Conditioning, seeds: list[int]) -> list[Run]:
    """Sample with the stock pipeline, and return one run for each prompt."""
    noisy, times = [], []

    def record(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sample, time = args[:2] or (kwargs["hidden_states"], kwargs["timestep"])
        # With guidance the batch is doubled, and its second half is the prompts'.
        noisy.append(sample[-len(seeds) :].to("cpu", copy=True))
        times.append(time.expand(len(sample))[-len(seeds) :].to("cpu", copy=True))

    with model.denoiser.register_forward_pre_hook(record, with_kwargs=True):
        model.sample(text, seeds, model.family.undecoded)
    return list(zip(torch.stack(noisy, 1), torch.stack(times, 1), strict=True))


class States:
    """Two runs for each template, one with the neutral word and one with a harmless word.

    A run for every prompt would take a real model days. The template sets the scene, so its runs serve
    every word that is put in it; teacher and student always see the same state.
    """

    def __init__(
        self, model: Model, examples: Examples, cache: PromptCache, settings: Settings, seed: int
    ) -> None:
        rng, self._device = random.Random(seed), model.denoiser.device
        batch, self._early = settings.micro_batch, settings.early
        chosen = [
            e for side in (examples.offensive, examples.keep) for e in {e.template: e for e in side}.values()
        ]
        self._runs: dict[str, list[Run]] = defaultdict(list)
        with tqdm(total=len(chosen), desc="Sampling the base", unit=" runs", mininterval=1) as bar:
            for start in range(0, len(chosen), batch):
                chunk = chosen[start : start + batch]
                text = cache[(example.teacher_prompt for example in chunk)]
                runs = record_runs(model, text, [rng.getrandbits(32) for _ in chunk])
                for example, run in zip(chunk, runs, strict=True):
                    self._runs[example.template].append(run)
                bar.update(len(chunk))

    def draw(self, templates: Iterable[str], rng: random.Random) -> tuple[torch.Tensor, torch.Tensor]:
        """One state for each template: noisy [n, ...] and times [n]."""
        drawn = []
        for template in templates:
            noisy, times = rng.choice(self._runs[template])
            step = int(len(times) * rng.random() ** self._early)
            drawn.append((noisy[step], times[step]))
        noisy, times = (torch.stack(part).to(self._device) for part in zip(*drawn, strict=True))
        return noisy, times
