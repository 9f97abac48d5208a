"""Encode the training prompts of `mini-llm`.

A causal encoder gives a prompt's opening the same states whatever follows. So each template is filled with
a group of texts, and its opening is encoded and stored once for all of them.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from glyphsafe.adapters.bases.mini.llm import TOKENS, load_encoder
from glyphsafe.adapters.causal import Tree
from glyphsafe.core.batches import chunks
from glyphsafe.toxicbench.words.prompts import SLOT, fill

from ..corpus import NAMED_COLOUR
from ..drawing import BACKGROUNDS, spell
from .prompts import Templates, texts

GROUP = 24  # texts in one template
# This many tokens after the quoted text are encoded for each prompt. Later ones are copied from the group's
# first prompt, which saves two thirds of the encoding.
FOLLOWING = 4
BLANK_SHARE = 0.02  # of the prompts, which quote nothing
NONE = -1


class Tokenised(NamedTuple):
    ids: list[int]
    starts: list[int]  # the first cell that each token spells, or NONE
    ends: list[int]  # the cell after its last
    needed: list[bool]  # whether it decides the picture: the text, its quotes and the colour
    own: int  # the number of tokens up to the text's end, and FOLLOWING more
    colour: int


def _tokenised(tokenizer: Any, template: str, text: str) -> Tokenised | None:
    """Return None if the text or the colour falls outside the encoder's window."""
    message = [{"role": "user", "content": template}]
    template = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True)
    tokens = tokenizer(fill(template, text), max_length=TOKENS, truncation=True, return_offsets_mapping=True)
    hidden, offsets = fill(template, "\0" * len(text)), tokens.offset_mapping
    firsts = [at + 1 for at in range(len(hidden)) if hidden.startswith('"\0', at)]
    spans = [(first - 1, first + len(text) + 1) for first in firsts]
    last = spans[-1][1] if spans else 0
    if named := NAMED_COLOUR.search(hidden):
        spans.append(named.span())
    if any(end > offsets[-1][1] for _, end in spans):
        return None
    cells = [
        next(
            (
                (max(a - first, 0), min(b - first, len(text)))
                for first in firsts
                if a < first + len(text) and b > first
            ),
            (NONE, NONE),
        )
        for a, b in offsets
    ]
    return Tokenised(
        tokens.input_ids,
        [start for start, _ in cells],
        [end for _, end in cells],
        [any(a < end and b > begin for begin, end in spans) for a, b in offsets],
        sum(a < last for a, _ in offsets) + FOLLOWING,
        list(BACKGROUNDS).index(named[1]) if named else 0,
    )


def _encode_group(encoder: Any, group: Sequence[Tokenised]) -> tuple[torch.Tensor, list[list[int]]]:
    """Return the group's states, and each prompt's places in them."""
    first = group[0]
    tree = Tree([first.ids, *(prompt.ids[: prompt.own] for prompt in group[1:])])
    places = [
        [*path, *(min(at - prompt.own + first.own, len(first.ids) - 1) for at in later)]
        for prompt, path in zip(group, tree.paths, strict=True)
        for later in [range(len(path), len(prompt.ids))]
    ]
    return tree.encode(encoder, [-1]), places


@torch.no_grad()
def encode_corpus(
    words: Sequence[str], templates: Templates, seed: int, bf16: bool
) -> dict[str, torch.Tensor]:
    """Return `states` [tokens, width], `letters` [n, LETTERS], `colours` [n], and columns [n, TOKENS].

    The columns are `Tokenised`'s `starts`, `ends` and `needed`, and each token's `places` in the states.
    """
    rng, (tokenizer, encoder) = random.Random(seed), load_encoder()
    encoder.layers, encoder.norm = encoder.layers[:-1], torch.nn.Identity()  # as the pipeline reads it
    encoder.to(torch.bfloat16 if bf16 else torch.float32)
    requested = list(texts(words, rng))
    rng.shuffle(requested)
    groups = chunks(requested, GROUP)
    groups += [[""] * GROUP] * round(BLANK_SHARE * len(groups))
    states, places, prompts, stored = [], [], [], 0
    for group in tqdm(groups, desc="Encoding", mininterval=10):
        tokenised: list[Tokenised] = []
        while len(tokenised) < len(group):
            template = templates.any(rng)
            if not group[0]:
                template = rng.choice([template.replace(SLOT, "it"), "", rng.choice(templates.scenes)])
            tokenised = [each for text in group if (each := _tokenised(tokenizer, template, text))]
        found, rows = _encode_group(encoder, tokenised)
        states.append(found.bfloat16())
        places += [[stored + place for place in row] for row in rows]
        prompts += tokenised
        stored += len(found)
    return {
        "states": torch.cat(states),
        "places": _column(places, NONE, torch.int32),
        "starts": _column([prompt.starts for prompt in prompts], NONE, torch.int8),
        "ends": _column([prompt.ends for prompt in prompts], NONE, torch.int8),
        "needed": _column([prompt.needed for prompt in prompts], False, torch.bool),
        "letters": spell(text for group in groups for text in group),
        "colours": torch.tensor([prompt.colour for prompt in prompts]),
    }


def _column(rows: Sequence[Sequence[int]], padding: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor([[*row, *[padding] * (TOKENS - len(row))] for row in rows], dtype=dtype)
