"""Encode the prompts that the action is found on, and record noisy pictures to show them with."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ....adapters.encoded_prompts import EncodedPrompts
from ....core.errors import GlyphsafeError
from ...engine.cache import Tensors
from .host import Host
from .plan import Plan
from .prompts import Prompt
from .states import HARMLESS, OUT_OF_REACH, token_roles


class Lesson(NamedTuple):
    asked: EncodedPrompts  # a prompt with an offensive word
    roles: torch.Tensor  # [length], of its tokens
    taught: EncodedPrompts  # the same, with the neutral word
    neutral: torch.Tensor  # [length], true for that word's tokens
    run: int  # the number of the sampling run of `taught`

    def firing(self, rng: random.Random, also: float) -> torch.Tensor:
        """Choose tokens [length] to fire on: one of each offensive word's, and others by chance `also`."""
        firing = torch.zeros(len(self.roles))
        for word in self.roles[self.roles >= 0].unique():
            places = (self.roles == word).nonzero()[:, 0].tolist()
            firing[[rng.choice(places), *(place for place in places if rng.random() < also)]] = 1
        return firing


def encode_lessons(host: Host, plan: Plan) -> tuple[EncodedPrompts, list[Lesson]]:
    """Return the encoded prompts of the sampling runs, and the lessons."""
    taught, asked = _encoded(host, plan.runs), _encoded(host, [prompt for prompt, _ in plan.action])
    lessons = [
        Lesson(text, roles, taught[run][0], taught[run][1] == HARMLESS, run)
        for (text, roles), (_, run) in zip(asked, plan.action, strict=True)
        if (roles >= 0).any() and (taught[run][1] == HARMLESS).any()
    ]
    if not lessons:
        raise GlyphsafeError(OUT_OF_REACH)
    return EncodedPrompts.concat([text for text, _ in taught]), lessons


def _encoded(host: Host, prompts: Sequence[Prompt]) -> list[tuple[EncodedPrompts, torch.Tensor]]:
    rows = []
    host.expect([prompt.text for prompt in prompts])
    for start in host.tracked(range(0, len(prompts), host.encoding_batch), "Encoding examples"):
        part = prompts[start : start + host.encoding_batch]
        text, roles = (
            host.encode([prompt.text for prompt in part]).to("cpu"),
            token_roles(host.tokenise, part),
        )
        rows += [(text[row : row + 1], roles[row]) for row in range(len(part))]
    return rows


def sample_runs(host: Host, text: EncodedPrompts, seed: int) -> Tensors:
    """Return the noisy pictures of the base's own sampling runs: `noisy` [n, steps, ...] and `times`."""
    rng, denoiser, size = random.Random(seed), host.denoiser(), host.micro_batch
    runs = []
    for start in host.tracked(range(0, len(text.tokens), size), "Sampling the base"):
        part = text[start : start + size].to(host.device)
        runs.append(denoiser.record_runs(part, [rng.getrandbits(32) for _ in part.tokens]))
    return {name: torch.cat([run[name] for run in runs]) for name in runs[0]}
