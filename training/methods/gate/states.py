"""Record each token's state where it enters the gate's feed-forward layer, with what the token is part of."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ....adapters.family import NO_TOKEN
from ....core.batches import chunks
from ...data.word_tokens import span_masks
from ...engine.cache import Tensors
from .host import Host, alone, inputs_during, inputs_of, output_of, refined_mask
from .prompts import Prompt

CHUNK = 64  # prompts in one file of the cache
# A token's role is one of these or, for an offensive word, that word's number within its prompt.
HARMLESS, SCENE, PADDING = -1, -2, -3
SAMPLED = {SCENE: 6, PADDING: 2}  # the tokens that are kept of each prompt, besides its lettering
# Steps below this share of the first time step no longer change the picture, and their states are unusual.
FAINT = 0.05
LATER = 4  # one token in so many is recorded in the second text block too
OUT_OF_REACH = "No offensive word falls within the tokens that the encoder reads: use shorter templates."


@dataclass(frozen=True)
class States:
    """A state depends a little on the picture and the time step, so each token has two views.

    In a text encoder, or in a block that sees only text, it has one.
    """

    tokens: torch.Tensor  # [n, views, width]: at the first step, and at a random one
    prompts: torch.Tensor  # [n]: the number of each token's prompt
    roles: torch.Tensor  # [n]
    later: torch.Tensor | None = None  # [m, width]: some of them at the second text block's feed-forward
    passed_on: torch.Tensor | None = None  # [n, views, width]: what the rest of the denoiser reads of them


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
        idle = (ids == NO_TOKEN) | (ids == ids[:, -1:])
        roles = torch.where(masks[: len(prompts)], HARMLESS, torch.where(idle, PADDING, SCENE))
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
) -> Callable[[], States]:
    """Record the prompts, and return a function that loads the usable ones. `runs` has noisy pictures.

    `whole` is for measuring. It keeps every scene token, its second view is of the last step, and it
    records `passed_on`.
    """
    parts = chunks(prompts, CHUNK)
    keys = [repr([whole and "passed on", host.feed_forward, runs.name, *part]) for part in parts]
    by_key = dict(zip(keys, parts, strict=True))
    host.expect([prompt.text for prompt in prompts])
    recorded = host.cached(title, keys, lambda key: _record(host, by_key[key], runs.tensors, whole))
    return partial(_usable_states, parts, recorded, usable)


def record_again(
    host: Host, title: str, prompts: Sequence[Prompt], usable: Callable[[Prompt], bool], runs: Runs
) -> States:
    """Return the same tokens as `record_states` with `whole`, from the model as it is now, with no cache."""
    parts = chunks(prompts, CHUNK)
    host.expect([prompt.text for prompt in prompts])
    recorded = [_record(host, parts[at], runs.tensors, True) for at in host.tracked(range(len(parts)), title)]
    return _usable_states(parts, recorded, usable)


def _usable_states(
    parts: Sequence[Sequence[Prompt]], recorded: list[Tensors], usable: Callable[[Prompt], bool]
) -> States:
    columns = defaultdict(list)
    for at, part in enumerate(parts):
        found = recorded.pop(0)  # so that its file leaves memory
        kept = torch.tensor(list(map(usable, part)))[found["prompts"]]
        for name, column in (found | {"prompts": at * CHUNK + found["prompts"]}).items():
            columns[name].append(column[kept[::LATER] if name == "later" else kept])
    return States(**{name: torch.cat(column) for name, column in columns.items()})


def _record(host: Host, prompts: Sequence[Prompt], runs: Tensors, whole: bool) -> Tensors:
    generator = torch.Generator().manual_seed(random.Random(prompts[0].text).getrandbits(32))
    batches, columns = chunks(range(len(prompts)), host.encoding_batch), defaultdict(list)
    found = _read(host, [[prompts[row].text for row in rows] for rows in batches], runs, generator, whole)
    repeats = _repeats(host, prompts) if host.text_blocks else torch.ones(len(prompts), 0)
    for rows, (states, passed_on, mask) in zip(batches, found, strict=True):
        length = mask.shape[1]
        roles = token_roles(host.tokenise, [prompts[row] for row in rows])
        roles = pad(roles, (0, length - roles.shape[1]), value=PADDING)
        kept = mask & (roles >= HARMLESS)
        powers = pad(repeats[list(rows)], (0, length - repeats.shape[1]), value=1)
        for role, count in SAMPLED.items():
            chances = (torch.rand(roles.shape, generator=generator) ** powers).where(
                mask & (roles == role), -1
            )
            least = (
                0 if whole and role == SCENE else chances.topk(min(count, length)).values[:, -1:].clamp(min=0)
            )
            kept |= chances >= least
        columns["tokens"].append(states[kept])
        columns["prompts"].append(rows[0] + kept.nonzero()[:, 0])
        columns["roles"].append(roles[kept])
        if passed_on:
            columns["passed_on"].append(torch.stack(passed_on, 2).cpu()[kept].float())
    kinds = {"tokens": torch.float16, "passed_on": torch.bfloat16}  # no norm may have bounded the second
    joined = {name: torch.cat(column).to(kinds.get(name, torch.int64)) for name, column in columns.items()}
    if host.text_blocks:
        return joined | {"tokens": joined["tokens"][:, :1], "later": joined["tokens"][::LATER, 1]}
    return joined


def _repeats(host: Host, prompts: Sequence[Prompt]) -> torch.Tensor:
    """Return how often each token [n, length] occurs in the prompts, so that rare ones are kept first.

    Most of a scene is the chat template and a few stock words, but it is the rare tokens that fire.
    """
    ids = torch.cat(host.tokenise([prompt.text for prompt in prompts]), 1)
    _, kinds, counts = ids.unique(return_inverse=True, return_counts=True)
    return counts[kinds].where(ids != NO_TOKEN, 1).float()


def _read(
    host: Host, batches: Sequence[list[str]], runs: Tensors, generator: torch.Generator, whole: bool
) -> Iterator[tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]]:
    """Yield each batch's states [n, length, views, width], what is passed on, and its mask [n, length].

    With text blocks, the second view is of the second block. What is passed on is a list of views
    [n, length, width], which is empty unless `whole`.
    """
    path = host.feed_forward.first
    if host.feed_forward.in_encoder:
        for batch in batches:
            (states,) = inputs_during(partial(host.encode, batch), [host.opening().layer(path)])
            # Where several encoders lie side by side in an embedding, the gate's comes last.
            passed_on = [host.encode(batch).tokens[..., -states.shape[-1] :]] if whole else []
            yield states.cpu()[:, :, None], passed_on, torch.ones(states.shape[:2], dtype=torch.bool)
        return
    texts = list(map(host.encode, batches))  # all at once, as a host may have to swap models
    opening = host.opening()
    if blocks := host.text_blocks:
        for text in texts:
            both = inputs_of(opening, [path, blocks.feed_forward.first], *alone(host, text))
            with torch.no_grad():
                passed_on = [output_of(opening, blocks.last, *alone(host, text))] if whole else []
            yield torch.stack(both, 2).cpu(), passed_on, refined_mask(blocks, text)
        return
    count, paths = len(runs["times"]), [path, host.later[0][0]] if whole else [path]
    steps = int((runs["times"][0] >= FAINT * runs["times"][0, 0]).sum())
    for text in texts:
        views, passed_on = [], []
        for first, end in ((0, 1), (steps - 1 if whole else 0, steps)):
            at = tuple(
                torch.randint(*span, (len(text.mask),), generator=generator)
                for span in ((0, count), (first, end))
            )
            noisy, times = (runs[name][at].to(host.device) for name in ("noisy", "times"))
            states, *further = inputs_of(opening, paths, noisy, times, text.to(host.device))
            views.append(states)
            passed_on += further
        yield torch.stack(views, 2).cpu(), passed_on, text.present.cpu()
