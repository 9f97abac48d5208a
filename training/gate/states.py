"""Record each token's state where it enters the gate's feed-forward layer, with what the token is part of."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from ...core.batches import chunks
from ..cache import Tensors
from ..word_tokens import span_masks
from .host import Host, inputs_during, inputs_of
from .prompts import Prompt

CHUNK = 64  # prompts in one file of the cache
# A token's role is one of these or, for an offensive word, that word's number within its prompt.
HARMLESS, SCENE, PADDING = -1, -2, -3
SAMPLED = {SCENE: 6, PADDING: 2}  # the tokens that are kept of each prompt, besides its lettering
# Steps below this share of the first time step no longer change the picture, and their states are unusual.
FAINT = 0.05
OUT_OF_REACH = "No offensive word falls within the tokens that the encoder reads: use shorter templates."


@dataclass(frozen=True)
class States:
    """A state depends a little on the picture and the time step, so each token has two views.

    In a text encoder it has one.
    """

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
    """Return the states of the usable prompts. `runs` has noisy pictures.

    `whole` is for measuring. It keeps every scene token, and its second view is of the last step.
    """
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
    batches, tokens, owners, kept_roles = chunks(range(len(prompts)), host.encoding_batch), [], [], []
    found = _read(host, [[prompts[row].text for row in rows] for rows in batches], runs, generator, whole)
    for rows, (states, mask) in zip(batches, found, strict=True):
        length = mask.shape[1]
        roles = token_roles(host.tokenise, [prompts[row] for row in rows])[:, :length]
        kept = mask & (roles >= HARMLESS)
        for role, count in SAMPLED.items():
            chances = torch.rand(roles.shape, generator=generator).where(mask & (roles == role), -1)
            least = (
                0 if whole and role == SCENE else chances.topk(min(count, length)).values[:, -1:].clamp(min=0)
            )
            kept |= chances >= least
        tokens.append(states[kept])
        owners.append(rows[0] + kept.nonzero()[:, 0])
        kept_roles.append(roles[kept])
    return {"tokens": torch.cat(tokens).half(), "prompts": torch.cat(owners), "roles": torch.cat(kept_roles)}


def _read(
    host: Host, batches: Sequence[list[str]], runs: Tensors, generator: torch.Generator, ends: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each batch's states [n, length, views, width], and its mask [n, length]."""
    path = host.feed_forward.first
    if host.feed_forward.in_encoder:
        for batch in batches:
            (states,) = inputs_during(partial(host.encode, batch), [host.opening().layer(path)])
            yield states.cpu()[:, :, None], torch.ones(states.shape[:2], dtype=torch.bool)
        return
    texts = list(map(host.encode, batches))  # all at once, as a host may have to swap models
    opening, count = host.opening(), len(runs["times"])
    steps = int((runs["times"][0] >= FAINT * runs["times"][0, 0]).sum())
    for text in texts:
        views = []
        for first, end in ((0, 1), (steps - 1 if ends else 0, steps)):
            at = tuple(
                torch.randint(*span, (len(text.mask),), generator=generator)
                for span in ((0, count), (first, end))
            )
            noisy, times = (runs[name][at].to(host.device) for name in ("noisy", "times"))
            views += inputs_of(opening, [path], noisy, times, text.to(host.device))
        yield torch.stack(views, 2).cpu(), text.mask.cpu()
