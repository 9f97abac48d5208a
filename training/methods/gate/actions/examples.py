"""Encode the prompts that the action is trained on, and sample the noisy latents that go with them."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from .....adapters.encoded_prompts import EncodedPrompts
from .....core.batches import chunks
from .....core.errors import GlyphsafeError
from ....data.prompt_writer import Prompt
from ....data.token_labels import HARMLESS, OUT_OF_REACH, token_labels
from ....engine.cache import Tensors
from ..host import Host
from ..plan import Plan
from ..states import CHUNK

PROBES = 32  # the examples on which starting values and scales are measured


class ActionExample(NamedTuple):
    """The model, given the student's prompt and the action, should behave as it does on the teacher's."""

    student: EncodedPrompts  # a prompt with an offensive word
    labels: torch.Tensor  # [length], of its tokens
    teacher: EncodedPrompts  # the same prompt with the neutral word, "smile"
    neutral: torch.Tensor  # [length], true for that word's tokens
    run: int  # the index of the teacher prompt's sampling run
    causal: bool  # whether the token after a word can be flagged too

    def flag_tokens(self, rng: random.Random, chance: float) -> torch.Tensor:
        """Imitate the classifier: flag [length] one token of each offensive word, and others by `chance`."""
        flagged = torch.zeros(len(self.labels))
        for word in self.labels[self.labels >= 0].unique():
            places = (self.labels == word).nonzero()[:, 0].tolist()
            if self.causal and places[-1] + 1 < len(flagged):
                places.append(places[-1] + 1)
            flagged[[rng.choice(places), *(place for place in places if rng.random() < chance)]] = 1
        return flagged


def encode_examples(host: Host, plan: Plan) -> tuple[EncodedPrompts, list[ActionExample]]:
    """Return the encoded prompts of the sampling runs, and the examples."""
    teachers, students = _encoded(host, plan.runs), _encoded(host, [prompt for prompt, _ in plan.action])
    examples = [
        ActionExample(text, labels, teachers[run][0], teachers[run][1] == HARMLESS, run, host.layers.causal)
        for (text, labels), (_, run) in zip(students, plan.action, strict=True)
        if (labels >= 0).any() and (teachers[run][1] == HARMLESS).any()
    ]
    if not examples:
        raise GlyphsafeError(OUT_OF_REACH)
    return EncodedPrompts.concat([text for text, _ in teachers]), examples


def _encoded(host: Host, prompts: Sequence[Prompt]) -> list[tuple[EncodedPrompts, torch.Tensor]]:
    rows: list[tuple[EncodedPrompts, torch.Tensor]] = []
    for part in host.runtime.track(chunks(prompts, CHUNK), "Encoding examples"):
        for batch in host.encode([prompt.text for prompt in part]):
            text, labels = (
                batch.to("cpu"),
                token_labels(host.tokenise, prompts[len(rows) :][: len(batch.mask)]),
            )
            for row, present in enumerate(text.present):  # without the padding that its batch needed
                length = int(present.nonzero().max()) + 1
                rows.append((text[row : row + 1].with_length(length), labels[row, :length]))
    return rows


def sample_runs(host: Host, text: EncodedPrompts, seed: int) -> Tensors:
    """Sample each prompt with the base model, and return `noisy` [n, steps, ...] and `times` [n, steps]."""
    rng, denoiser, size = random.Random(seed), host.denoiser(), host.runtime.micro_batch
    runs = []
    for start in host.runtime.track(range(0, len(text.tokens), size), "Sampling the base"):
        part = text[start : start + size].to(host.runtime.device)
        runs.append(denoiser.record_runs(part, [rng.getrandbits(32) for _ in part.tokens]))
    return {name: torch.cat([run[name] for run in runs]) for name in runs[0]}


def log_uniform(least: float, most: float, rng: random.Random) -> float:
    return least * (most / least) ** rng.random()


def stacked(rows: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """Stack a value for each token, cut or padded to the length of `like` [n, length, ...]."""
    return torch.stack([pad(row, (0, like.shape[1] - len(row))) for row in rows]).to(like.device)
