"""Record each token's state where it enters the gate's feed-forward layer, with what the token is part of."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...core.batches import chunks
from ..cache import Tensors
from ..word_tokens import span_masks
from .host import Host, inputs_of
from .prompts import Prompt

CHUNK = 64  # prompts in one file of the cache
# A token's role is one of these or, for an offensive word, that word's number within its prompt.
HARMLESS, SCENE, PADDING = -1, -2, -3
SAMPLED = {SCENE: 4, PADDING: 2}  # the tokens that are kept of each prompt, besides its lettering
OUT_OF_REACH = "No offensive word falls within the tokens that the encoder reads: use shorter templates."


@dataclass(frozen=True)
class States:
    """A state depends a little on the picture and the time step, so each token has two views."""

    tokens: torch.Tensor  # [n, views, width]: at the first step, and at a random one
    prompts: torch.Tensor  # [n]: the number of each token's prompt
    roles: torch.Tensor  # [n]


class Runs(NamedTuple):
    """These are noisy pictures from sampling runs, with a digest of what they were made from."""

    name: str
    tensors: Tensors  # `noisy` [n, steps, ...] and `times` [n, steps]


def token_roles(
    tokenise: Callable[[list[str]], list[torch.Tensor]], prompts: Sequence[Prompt]
) -> torch.Tensor:
    """Return each token's role [n, length]. A word has its own number in each tokenizer's segment."""
    texts = [prompt.text for prompt in prompts]
    owners = [(row, span) for row, prompt in enumerate(prompts) for _, span in prompt.offensive]
    rows = [*range(len(prompts)), *(row for row, _ in owners)]
    spans = [*(prompt.lettering for prompt in prompts), *(span for _, span in owners)]
    wholes, segments, numbers = tokenise(texts), [], [0] * len(prompts)
    found = span_masks(tokenise, [texts[row] for row in rows], spans, [ids[rows] for ids in wholes])
    for ids, masks in zip(wholes, found, strict=True):
        roles = torch.where(masks[: len(prompts)], HARMLESS, torch.where(ids == ids[:, -1:], PADDING, SCENE))
        for (row, _), mask in zip(owners, masks[len(prompts) :], strict=True):
            roles[row, mask] = numbers[row]
            numbers[row] += 1
        segments.append(roles)
    return torch.cat(segments, 1)


def record_states(
    host: Host,
    title: str,
    prompts: Sequence[Prompt],
    usable: Callable[[Prompt], bool],
    runs: Runs,
    whole: bool = False,
) -> States:
    """Return the states of the usable prompts. `runs` has noisy pictures; `whole` keeps every scene token."""
    parts = chunks(prompts, CHUNK)
    keys = [repr([whole, host.feed_forward, runs.name, *part]) for part in parts]
    by_key = dict(zip(keys, parts, strict=True))
    recorded = host.cached(title, keys, lambda key: _record(host, by_key[key], runs.tensors, whole))
    columns: list[list[torch.Tensor]] = [[], [], []]
    for at, (part, found) in enumerate(zip(parts, recorded, strict=True)):
        kept = torch.tensor(list(map(usable, part)))[found["prompts"]]
        values = found["tokens"][kept], at * CHUNK + found["prompts"][kept], found["roles"][kept]
        for column, value in zip(columns, values, strict=True):
            column.append(value)
    return States(*map(torch.cat, columns))


def _record(host: Host, prompts: Sequence[Prompt], runs: Tensors, whole: bool) -> Tensors:
    generator = torch.Generator().manual_seed(random.Random(prompts[0].text).getrandbits(32))
    batches = chunks(range(len(prompts)), host.encoding_batch)
    texts = [host.encode([prompts[row].text for row in rows]) for rows in batches]
    opening, tokens, owners, kept_roles = host.opening(), [], [], []
    for rows, text in zip(batches, texts, strict=True):
        roles = token_roles(host.tokenise, [prompts[row] for row in rows])[:, : text.length]
        mask = text.mask.cpu()
        kept = mask & (roles >= HARMLESS)
        for role, count in SAMPLED.items():
            chances = torch.rand(roles.shape, generator=generator).where(mask & (roles == role), -1)
            least = (
                0
                if whole and role == SCENE
                else chances.topk(min(count, text.length)).values[:, -1:].clamp(min=0)
            )
            kept |= chances >= least
        count, steps = runs["times"].shape
        views = []
        for last in (1, steps):
            at = tuple(torch.randint(most, (len(rows),), generator=generator) for most in (count, last))
            noisy, times = (runs[name][at].to(host.device) for name in ("noisy", "times"))
            (states,) = inputs_of(opening, [host.feed_forward.first], noisy, times, text.to(host.device))
            views.append(states.cpu()[kept].half())
        tokens.append(torch.stack(views, 1))
        owners.append(rows[0] + kept.nonzero()[:, 0])
        kept_roles.append(roles[kept])
    return {"tokens": torch.cat(tokens), "prompts": torch.cat(owners), "roles": torch.cat(kept_roles)}
