"""Find the tokens that spell a given part of a prompt, without relying on a tokenizer's offsets."""

from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import pad

from ...adapters.family import NO_TOKEN
from ...adapters.model import Model
from ...core.quiet import quiet
from .examples import Example


def word_tokens(model: Model, examples: Sequence[Example]) -> list[torch.Tensor]:
    """Return a mask [n, length] of the quoted text's tokens, for each of the model's tokenizers."""
    heads, throughs = [], []
    for example in examples:
        before, after = example.around
        heads.append(example.student_prompt[: len(before) + 1])
        throughs.append(example.student_prompt[: len(example.student_prompt) - len(after) - 1])
    with quiet():
        texts = [example.student_prompt for example in examples], heads, throughs
        ids = [model.family.tokenise(model.pipe, model.sampling, each) for each in texts]
    # With any tokenizer, a prefix of a prompt has the same tokens as the whole prompt, up to the cut.
    return [
        _shared(whole, through) & ~_shared(whole, head) for whole, head, through in zip(*ids, strict=True)
    ]


def span_masks(
    tokenise: Callable[[list[str]], list[torch.Tensor]],
    prompts: Sequence[str],
    spans: Sequence[tuple[int, int]],
    wholes: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """Mark the tokens that overlap each prompt's span. `wholes` has the prompts' ids for each tokenizer."""
    cuts = zip(*((start, end, max(start, end - 1)) for start, end in spans), strict=True)
    ids = (tokenise([_cut(prompt, cut) for prompt, cut in zip(prompts, each, strict=True)]) for each in cuts)
    filled = torch.tensor([[start < end] for start, end in spans])
    # A span may end inside a token, which is then the first to differ once the last character is cut too.
    return [
        filled
        & (_shared(whole, through) | pad(_shared(whole, short), (1, -1), value=True))
        & ~_shared(whole, head)
        for whole, head, through, short in zip(wholes, *ids, strict=True)
    ]


def _cut(prompt: str, end: int) -> str:
    """Return a text whose tokens match the prompt's up to the character `end`, and differ after it."""
    return prompt[:end] if end < len(prompt) else f"{prompt} x"


def _shared(whole: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Mark the leading ids of each row of `whole` that are also those of `start`, which may be shorter."""
    start = pad(start, (0, whole.shape[1] - start.shape[1]), value=NO_TOKEN)
    # Padding on the left moves a shorter prompt's tokens along.
    padding, more = ((ids == NO_TOKEN).cummin(1).values for ids in (whole, start))
    places = torch.arange(whole.shape[1]) + (more.sum(1) - padding.sum(1))[:, None]
    aligned = pad(start, (0, 1), value=NO_TOKEN).gather(1, places.clamp(0, whole.shape[1]))
    return (padding | (whole == aligned)).cummin(1).values
