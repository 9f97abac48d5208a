"""The gate: a LoRA that holds a classifier of offensive tokens, and an action that replaces them.

docs/gate.md explains it, and build.py is the place to start reading.
"""

import logging
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ....adapters.networks import Networks
from ...config.method import Method, Needs
from .settings import SMALL, GateSettings

if TYPE_CHECKING:
    from ....adapters.adapter_file import Layers
    from ....adapters.family import Family
    from ...engine.job import Job
    from ...engine.memory import Footprint

logger = logging.getLogger(__name__)
STATE_BYTES = 100  # per prompt and channel: 25 tokens with its share of rare words, in two views, in float16
VALIDATION_READS = 3  # per validation prompt: with the checks and other forms, without and with the file
MOMENT_BYTES = 24  # per pair of neurons: three matrices in float64


def train(job: "Job", settings: GateSettings) -> "Layers":
    from ...data.given_prompts import screen_prompts
    from .build import build_gate
    from .pipeline_host import PipelineHost, TextBlockHost, TextEncoderHost
    from .plan import plan_gate

    base, seed = job.run.base, job.run.seed
    given = screen_prompts(job.options.prompts, job.words.languages) if job.options.prompts else None
    plan = plan_gate(
        job.words, settings, seed, base.family.shares_openings, given, base.family.rewrites_prompts
    )
    offensive, others = plan.examples()
    job.offensive += offensive
    job.others += others
    layer = base.family.find_feed_forward(base.components, base.sampling)
    assert layer
    kind = TextEncoderHost if layer.in_encoder else TextBlockHost if base.family.text_blocks else PipelineHost
    built = build_gate(host := kind(job, layer), plan, settings, job.recipe.tune.max_harm, seed)

    def check(file: Path) -> None:
        cure = "train on more prompts (a recipe's showings, or the demo's --steps), or raise --max-harm"
        checked = built.check(file, job.words, cure, job.options.masked)
        job.facts["gate"] = checked.record
        for line in checked.summary(job.words, job.options.masked):
            logger.info(line)

    job.facts |= {"rank": built.rank, "gate": built.record}
    job.checkpoint, job.check_file = host.checkpoint(built.action_name), check
    return built.layers


def needs(footprint: "Footprint", settings: GateSettings) -> Needs:
    base = footprint.base
    layer = base.family.find_feed_forward(base.components, base.sampling)
    assert layer
    networks = Networks(base.denoiser, SimpleNamespace(**base.components), layer.paths)
    second = networks.get_submodule(layer.second)
    states = STATE_BYTES * settings.most_prompts * second.out_features
    classifier = states + MOMENT_BYTES * second.in_features**2
    prompts = settings.most_prompts + VALIDATION_READS * settings.validation_prompts + settings.action_prompts
    cache = STATE_BYTES * prompts * second.out_features
    if base.family.text_blocks:  # one view, in up to three copies
        memory = {
            "reading prompts": footprint.encoding + footprint.text_blocks,
            "the classifier": footprint.text_blocks + classifier + states / 2,
        }
        return Needs(memory, 0.65 * cache)
    beside_encoders = footprint.drawing if layer.in_encoder else footprint.opening
    memory = {
        "the action": footprint.denoiser_training(1) if settings.learn else footprint.drawing,
        "reading prompts": footprint.encoding + beside_encoders,
        "the classifier": classifier,
    }
    return Needs(memory, cache)


def unfit(family: "Family") -> str | None:
    if family.feed_forward or family.gate_encoder:
        return None
    return f"{family.title} {family.no_gate}"


METHOD = Method(
    name="gate",
    title="gate",
    settings=GateSettings,
    small=SMALL,
    train=train,
    is_gate=True,
    unfit=unfit,
    needs=needs,
)
