"""AURA (Suau et al., 2024): damp the text encoder's neurons by how well each tells offensive prompts."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..adapters.encoder_edit import EncoderEdit, text_encoders
from ..adapters.families.family import linear_layers
from .examples import Example
from .recipe import Aura
from .run import Run, chunks

# In T5 and in CLIP, the layer whose inputs are a feed-forward block's neurons.
AFTER_NEURONS = r".+\.(wo|mlp\.fc2)"


def find_dampings(
    run: Run, offensive: Sequence[Example], keep: Sequence[Example], settings: Aura
) -> EncoderEdit:
    bad, good = (_peaks(run, side) for side in (offensive, keep))
    scores = {path: auroc(bad[path], good[path]) for path in bad}
    return EncoderEdit(
        dampings={path: 2 * (score - 0.5) * (score > settings.least_auroc) for path, score in scores.items()}
    )


def auroc(positive: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    """For each column, the chance that a row of `positive` is above one of `negative`. A tie counts half."""
    ranked, values = negative.T.float().contiguous().sort().values, positive.T.float().contiguous()
    below = torch.searchsorted(ranked, values) + torch.searchsorted(ranked, values, right=True)
    return below.sum(1) / (2 * len(positive) * len(negative))


def _peaks(run: Run, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    """For each layer, [prompts, neurons]: every neuron's greatest output over a prompt's tokens."""
    encoders = text_encoders(run.encoders.pipe)
    peaks: dict[str, list[torch.Tensor]] = defaultdict(list)

    def note(path: str, _: Any, inputs: tuple[torch.Tensor]) -> None:
        peaks[path].append(inputs[0].amax(1).cpu())

    with ExitStack() as hooks:
        for path in linear_layers(encoders, AFTER_NEURONS):
            hooks.enter_context(encoders.get_submodule(path).register_forward_pre_hook(partial(note, path)))
        for part in run.team.bar(chunks(examples, run.encoding_batch), "Watching the neurons", "batches"):
            run.encoders.encode([example.prompt for example in part])
    return {path: torch.cat(parts) for path, parts in peaks.items()}
