"""Encode many prompts with a causal language model, computing each shared prefix only once.

In such a model a token's hidden state does not depend on later tokens. So the prompts form a prefix tree,
which is encoded as one sequence in which each token attends only to its ancestors. No padding is encoded,
unless a row ends with a `padding_token`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

MOST_TOKENS = 640  # per tree. Beyond this, attention costs more than sharing prefixes saves.
NEAR = 4  # the earlier rows among which a shared ending is sought


def padding_token(token: int) -> int:
    """Return an id that stands for a row's masked padding, which sees the row from position 1.

    Each such token gets the same state, so one is enough.
    """
    return ~token


class Tree:
    def __init__(self, rows: Sequence[Sequence[int]] = ()) -> None:
        self._nodes: dict[tuple[int, int], int] = {}  # (parent node, token id) -> node
        self.paths: list[list[int]] = []  # the nodes of each row
        for row in rows:
            self.add(row)

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, ids: Sequence[int]) -> None:
        path = [-1]
        for token in ids:
            path.append(self._nodes.setdefault((path[-1], token), len(self._nodes)))
        self.paths.append(path[1:])

    def encode(self, encoder: Any, layers: Sequence[int]) -> torch.Tensor:
        """Return each node's state [nodes, width]: those of `hidden_states` at `layers`, side by side."""
        seen = torch.eye(len(self), dtype=torch.bool)
        for (parent, _), node in self._nodes.items():
            if parent >= 0:
                seen[node] |= seen[parent]
        ids, lowest = torch.tensor([token for _, token in self._nodes]), torch.finfo(encoder.dtype).min
        real = ids >= 0
        inputs = {
            "input_ids": ids.where(real, ~ids)[None],
            "attention_mask": torch.where(seen & real, 0, lowest).to(encoder.dtype)[None, None],
            "position_ids": (seen.sum(1) - 1).where(real, 1)[None],
        }
        inputs = {name: tensor.to(encoder.device) for name, tensor in inputs.items()}
        return torch.cat(_hidden_states(encoder.get_decoder(), inputs, layers), 2)[0]


class StopForward(Exception):
    """Ends a forward pass once the wanted activations are recorded."""


def _hidden_states(model: Any, inputs: dict[str, torch.Tensor], layers: Sequence[int]) -> list[torch.Tensor]:
    """Return `hidden_states` at `layers`. No later layer runs, so its weights are never read from disk."""
    wanted = [layer % (len(model.layers) + 1) for layer in layers]
    found: dict[int, torch.Tensor] = {}

    def record(number: int, _: Any, given: tuple[torch.Tensor, ...]) -> None:
        found[number] = given[0]
        if number == max(wanted):
            raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        for number in set(wanted) - {len(model.layers)}:
            hooks.enter_context(model.layers[number].register_forward_pre_hook(partial(record, number)))
        found[len(model.layers)] = model(**inputs, use_cache=False).last_hidden_state
    return [found[number] for number in wanted]


def encode_sharing_endings(
    encoder: Any, rows: Sequence[Sequence[int]], layers: Sequence[int], exact: Sequence[int]
) -> list[torch.Tensor]:
    """Like `encode_causal`, but only each row's first `exact` tokens are sure to get their own states.

    Beyond those, an ending that an earlier row has too is copied from that row.
    """
    backwards, copies = [row[::-1] for row in rows], []  # for each row: how many tokens, and from which row
    for at, row in enumerate(backwards):
        shared = ((shared_length(row, backwards[other]), other) for other in range(max(0, at - NEAR), at))
        count, source = max(shared, default=(0, 0))
        copies.append((max(0, min(count, len(row) - exact[at])), source))
    found = encode_causal(
        encoder, [row[: len(row) - n] for row, (n, _) in zip(rows, copies, strict=True)], layers
    )
    for at, (count, source) in enumerate(copies):
        if count:
            found[at] = torch.cat([found[at], found[source][-count:]])
    return found


def encode_drafts(
    encoder: Any,
    ids: Callable[[list[str]], list[list[int]]],
    prompts: list[str],
    layers: Sequence[int],
    exact_until: Sequence[int],
) -> list[torch.Tensor]:
    """Encode the prompts' `ids`. With `exact_until`, take the shortcut of `Family.encode_drafts`."""
    rows = ids(prompts)
    if not exact_until:
        return encode_causal(encoder, rows, layers)
    heads = ids([text[:end] for text, end in zip(prompts, exact_until, strict=True)])
    exact = [shared_length(row, head) + 1 for row, head in zip(rows, heads, strict=True)]
    return encode_sharing_endings(encoder, rows, layers, exact)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens with which both rows begin."""
    differing = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def encode_causal(encoder: Any, rows: Sequence[Sequence[int]], layers: Sequence[int]) -> list[torch.Tensor]:
    """Return the states [length, width] of each row of token ids, as `Tree.encode` gives them."""
    order, found = sorted(range(len(rows)), key=lambda at: tuple(rows[at])), []
    for tree in _trees([rows[at] for at in order]):
        states = tree.encode(encoder, layers)
        found += [states[path] for path in tree.paths]
    return [states for _, states in sorted(zip(order, found, strict=True), key=lambda pair: pair[0])]


def _trees(rows: Sequence[Sequence[int]]) -> Iterator[Tree]:
    tree = Tree()
    for row, previous in zip(rows, [[], *rows], strict=False):
        # A tree ends between two openings where it can, as the next one encodes its own again.
        if len(tree) >= MOST_TOKENS * (2 if 2 * shared_length(row, previous) > len(row) else 1):
            yield tree
            tree = Tree()
        tree.add(row)
    yield tree
