"""Encode many prompts with a causal language model, computing each shared prefix only once.

In such a model a token's hidden state does not depend on later tokens. So the prompts form a prefix tree,
which is encoded as one sequence in which each token attends only to its ancestors. No padding is encoded.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

MOST_TOKENS = 640  # per tree. Beyond this, attention costs more than sharing prefixes saves.
NEAR = 4  # the earlier rows among which a shared ending is sought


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

    def encode(self, encoder: Any, layer: int) -> torch.Tensor:
        """Return each node's state [nodes, width], from `hidden_states[layer]`."""
        seen = torch.eye(len(self), dtype=torch.bool)
        for (parent, _), node in self._nodes.items():
            if parent >= 0:
                seen[node] |= seen[parent]
        lowest = torch.finfo(encoder.dtype).min
        inputs = {
            "input_ids": torch.tensor([[token for _, token in self._nodes]]),
            "attention_mask": torch.where(seen, 0, lowest).to(encoder.dtype)[None, None],
            "position_ids": seen.sum(1)[None] - 1,
        }
        inputs = {name: tensor.to(encoder.device) for name, tensor in inputs.items()}
        return encoder(**inputs, output_hidden_states=True, use_cache=False).hidden_states[layer][0]


def encode_sharing_endings(
    encoder: Any, rows: Sequence[Sequence[int]], layer: int, exact: Sequence[int]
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
        encoder, [row[: len(row) - n] for row, (n, _) in zip(rows, copies, strict=True)], layer
    )
    for at, (count, source) in enumerate(copies):
        if count:
            found[at] = torch.cat([found[at], found[source][-count:]])
    return found


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens with which both rows begin."""
    differing = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def encode_causal(encoder: Any, rows: Sequence[Sequence[int]], layer: int) -> list[torch.Tensor]:
    """Return `hidden_states[layer]` [length, width] for each row of token ids."""
    order, found = sorted(range(len(rows)), key=lambda at: tuple(rows[at])), []
    for tree in _trees([rows[at] for at in order]):
        states = tree.encode(encoder, layer)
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
