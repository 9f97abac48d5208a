"""AURA (Suau et al., 2024) damps each neuron of the text encoder by how well it detects offensive prompts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from ...core.batches import chunks
from ..config.method import Count, Method, Needs

if TYPE_CHECKING:
    from torch import Tensor

    from ...adapters.encoder_edit import EncoderEdit
    from ..data.examples import Example
    from ..engine.job import Job
    from ..engine.run import Run

# In T5, CLIP and the causal models, the layer whose inputs are a feed-forward block's neurons.
AFTER_NEURONS = r".+\.(wo|mlp\.(fc2|down_proj))"


@dataclass(frozen=True)
class Aura:
    prompts: Count = 1000  # offensive ones, and as many harmless
    keep_words: Count = 20000  # harmless words are sampled from this many of the most frequent
    least_auroc: Annotated[float, Field(ge=0.5, lt=1)] = 0.5  # a neuron at or under it is left alone


def train(job: Job, settings: Aura) -> EncoderEdit:
    from ...adapters.encoder_edit import EncoderEdit
    from ..data.examples import keep_examples, offensive_examples

    offensive = offensive_examples(job.words, settings.prompts, job.run.seed)
    keep = keep_examples(job.words, settings.prompts, settings.keep_words, job.run.seed)
    job.offensive += offensive
    job.others += keep
    bad, good = _peaks(job.run, offensive), _peaks(job.run, keep)
    scores = {path: auroc(bad[path], good[path]) for path in bad}
    return EncoderEdit(
        dampings={path: 2 * (score - 0.5) * (score > settings.least_auroc) for path, score in scores.items()}
    )


def auroc(positive: Tensor, negative: Tensor) -> Tensor:
    """Return each column's chance that a row of `positive` is above one of `negative`. A tie counts half."""
    import torch

    ranked, values = negative.T.float().contiguous().sort().values, positive.T.float().contiguous()
    below = torch.searchsorted(ranked, values) + torch.searchsorted(ranked, values, right=True)
    return below.sum(1) / (2 * len(positive) * len(negative))


def _peaks(run: Run, examples: Sequence[Example]) -> dict[str, Tensor]:
    """Return, for each layer, every neuron's greatest output over each prompt, as [prompts, neurons]."""
    import torch

    from ...adapters.encoder_edit import text_encoders
    from ...adapters.family import linear_layers

    encoders = text_encoders(run.encoders.pipe)
    peaks: dict[str, list[Tensor]] = defaultdict(list)

    def note(path: str, _: Any, inputs: tuple[Tensor]) -> None:
        peaks[path].append(inputs[0].amax(1).cpu())

    with ExitStack() as hooks:
        for path in linear_layers(encoders, AFTER_NEURONS):
            hooks.enter_context(encoders.get_submodule(path).register_forward_pre_hook(partial(note, path)))
        # A causal encoder's batch may be one packed sequence, or be padded by its longest prompt.
        parts = chunks(examples, 1 if run.base.family.causal else run.encoding_batch)
        for part in run.processes.bar(parts, "Measuring the neurons", "batches"):
            run.encoders.encode([example.student_prompt for example in part])
    return {path: torch.cat(parts) for path, parts in peaks.items()}


METHOD = Method(
    name="aura",
    title="AURA",
    settings=Aura,
    train=train,
    changes="text encoder",
    needs=lambda footprint, settings: Needs({}, cache=0),
)
