"""gate parts an adapter's two jobs: a small classifier decides, and one vector acts.

Only the vector is learnt through the denoiser. training/methods/gate/ has the stages.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ....adapters.networks import Networks
from ...config.method import Count, Method, Needs, NonNegative, Positive, Rank

if TYPE_CHECKING:
    from ....adapters.adapter_file import Layers
    from ....adapters.bases.base import Base
    from ....adapters.family import Family
    from ....adapters.gate_layers import FeedForward
    from ...engine.job import Job
    from ...engine.memory import Footprint

STATE_BYTES = 50  # for a prompt and a channel: a dozen tokens, in two views, at half precision
VALIDATION_READS = 3  # for each validation prompt: with the checks and other forms, without and with the file
MOMENT_BYTES = 24  # for a pair of neurons: three matrices in float64


@dataclass(frozen=True)
class Gate:
    # The classifier:
    neurons: Rank = 256  # the most scores in it. Each borrows a neuron, or two in a text encoder.
    showings: Count = 48  # of each offensive word, which decides the number of prompts
    least_prompts: Count = 8000
    most_prompts: Count = 30000  # past this, each word is shown less often
    keep_words: Count = 20000  # how much of the dictionary the harmless words are drawn from
    classifier_steps: Count = 3000
    noise: NonNegative = 0.5  # on the states, in units of their own spread
    spread: NonNegative = 0.07  # the weight of firing on all of a word's tokens, beside firing on one
    validation_prompts: Count = 1200  # on which the threshold is set
    # The action:
    learn: bool = True  # if not, it is taken in closed form, with no backward pass
    steps: Count = 300
    learning_rate: Positive = 0.05
    batch: Count = 4
    blocks: Count = 70  # the most later blocks whose keys and values it shifts
    erasing: Rank = 256  # the neurons that it borrows in a second text block
    action_prompts: Count = 300
    runs: Count = 12  # sampling runs, which give the noisy pictures


def shortened(settings: Gate, share: float) -> Gate:
    """Return the settings for a run that does about `share` of the work. The cheaper stages shrink less."""
    powers: dict[str, float] = {"showings": 1, "least_prompts": 1, "most_prompts": 1, "steps": 1, "runs": 1}
    powers |= {"classifier_steps": 0.4, "validation_prompts": 0.6}
    less: dict[str, Any] = {
        name: math.ceil(min(1, share) ** power * getattr(settings, name)) for name, power in powers.items()
    }
    return replace(settings, **less)


def train(job: Job, settings: Gate) -> Layers:
    from .build import build_gate
    from .pipeline_host import EncoderHost, PipelineHost, TextHost
    from .plan import plan_gate

    run, family = job.run, job.run.base.family
    plan = plan_gate(job.words, settings, run.seed, family.causal)
    layer = family.find_feed_forward(run.base.components, run.base.sampling)
    assert layer
    offensive, others = plan.examples()
    job.offensive += offensive
    job.others += others
    kind = EncoderHost if layer.in_encoder else TextHost if family.text_blocks else PipelineHost
    host = kind(job, layer, settings.learn)
    built = build_gate(host, plan, settings, job.recipe.tune.max_harm, run.seed)
    job.facts |= built.facts
    job.checkpoint = host.checkpoint(built.action_name)

    def check(file: Path) -> None:
        cure = "give it more prompts, by a recipe's showings or the demo's --steps, or raise --max-harm"
        checked = built.check(file, job.words, cure)
        job.facts["gate"] = checked.record
        for line in checked.account(job.words, job.options.masked):
            run.processes.say(line)

    job.check_file = check
    return built.layers


def needs(footprint: Footprint, settings: Gate) -> Needs:
    base = footprint.base
    layer = base.family.find_feed_forward(base.components, base.sampling)
    assert layer
    second = _second(base, layer)
    states = STATE_BYTES * settings.most_prompts * second.out_features
    classifier = states + MOMENT_BYTES * second.in_features**2
    prompts = settings.most_prompts + VALIDATION_READS * settings.validation_prompts + settings.action_prompts
    cache = STATE_BYTES * prompts * second.out_features
    if base.family.text_blocks:  # one view, in three copies at the most
        memory = {
            "reading prompts": footprint.encoding + footprint.text_blocks,
            "the classifier": footprint.text_blocks + classifier + states / 2,
        }
        return Needs(memory, 0.65 * cache)
    memory = {
        "the action": footprint.denoiser_training(1) if settings.learn else footprint.drawing,
        "reading prompts": footprint.encoding
        + (footprint.drawing if layer.in_encoder else footprint.opening),
        "the classifier": classifier,
    }
    return Needs(memory, cache)


def _second(base: Base, layer: FeedForward) -> Any:
    return Networks(base.denoiser, SimpleNamespace(**base.components), layer.paths).get_submodule(
        layer.second
    )


def unfit(family: Family) -> str | None:
    if family.feed_forward or family.gate_encoder:
        return None
    return f"{family.title} has no feed-forward layer for the text that a LoRA can reach"


METHOD = Method(
    name="gate",
    title="gate",
    settings=Gate,
    small={
        "neurons": 128,
        "most_prompts": 17000,
        "batch": 16,
        "steps": 250,
        "learning_rate": 0.1,
        "action_prompts": 400,
        "runs": 96,
        "erasing": 32,
    },
    train=train,
    is_gate=True,
    unfit=unfit,
    needs=needs,
)
