"""solve edits, in closed form, the layers that read the text encoder. It never loads the denoiser.

training/closed_form.py has the mathematics, and training/solver.py measures its inputs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ..config.method import Count, Method, Positive, Rank

if TYPE_CHECKING:
    from ...adapters.adapter_file import Layers
    from ..effort import Effort, Prices
    from ..engine.job import Job
    from ..engine.memory import Footprint

MOMENTS = 16  # square matrices of the encoder's width, in float64, that are held at once


@dataclass(frozen=True)
class Solve:
    rank: Rank = 32
    keep_weight: Positive = 8.0  # of the harmless tokens in the regression
    reach: Positive = 0.63  # how far an offensive token moves, in units of its own size
    offensive_prompts: Count = 2000
    keep_prompts: Count = 6000
    keep_words: Count = 20000  # how much of the dictionary the harmless prompts are drawn from


def train(job: Job, settings: Solve) -> Layers:
    from ...adapters.family import linear_layers
    from ..data.word_tokens import encode_segments
    from ..solver import Solver, plan_solve

    run, plan = job.run, plan_solve(job.words, settings, job.run.seed)
    job.offensive += plan.sides[0]
    job.others += plan.sides[1]
    weights = run.base.layer_weights(linear_layers(run.base.denoiser, run.base.family.entry))
    solver = Solver(partial(encode_segments, run), run.cache, run.processes)
    return solver.solve(weights.items(), plan, settings)


def memory(footprint: Footprint, _: Solve) -> dict[str, float]:
    width = max(layer.in_features for layer in footprint.layers(footprint.base.family.entry))
    return {"encoding": footprint.encoding + 8 * MOMENTS * width**2}


def effort(prices: Prices, settings: Solve) -> Effort:
    from ..effort import Effort

    width = prices.encoded / prices.tokens / prices.dtype.itemsize
    each = prices.encoding + 2 * prices.tokens * width**2
    return Effort((settings.offensive_prompts + settings.keep_prompts) * each, 3 * 8 * width**2)


METHOD = Method(
    name="solve",
    title="solve",
    help="solve needs no training, and is weaker.",
    order=2,
    settings=Solve,
    train=train,
    loads_denoiser=False,
    releasable=True,
    prefers_bf16=True,  # T5-XXL takes 19 GB in fp32
    memory=memory,
    effort=effort,
)
