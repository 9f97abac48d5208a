"""Finding the tokens that spell a prompt's quoted text."""

from collections.abc import Callable, Sequence

import torch

from ..adapters.model import Model
from ..adapters.quiet import quiet
from .examples import Example
from .run import Run, chunks
from .solve import Stretches


def word_masks(
    tokenise: Callable[[list[str]], list[torch.Tensor]], examples: Sequence[Example]
) -> list[torch.Tensor]:
    """`tokenise` gives ids [n, tokens] for each stretch of the encoded prompts, and so does this."""
    heads, throughs = [], []
    for example in examples:
        before, after = example.around
        heads.append(example.prompt[: len(before) + 1])
        throughs.append(example.prompt[: len(example.prompt) - len(after) - 1])
    ids = map(tokenise, ([example.prompt for example in examples], heads, throughs))
    # A prompt that is cut short shares its tokens with the whole one up to the cut, whatever the tokenizer.
    return [
        (whole == through).cummin(1).values & ~(whole == head).cummin(1).values
        for whole, head, through in zip(*ids, strict=True)
    ]


def word_tokens(model: Model, examples: Sequence[Example]) -> list[torch.Tensor]:
    with quiet():
        return word_masks(lambda texts: model.family.tokenise(model.pipe, model.sampling, texts), examples)


def stretches(run: Run, examples: Sequence[Example], title: str) -> Stretches:
    for part in run.team.bar(run.team.share(chunks(examples, run.encoding_batch)), title, "batches"):
        tokens = run.encoders.encode([example.prompt for example in part])["prompt_embeds"]
        masks = [mask.to(tokens.device) for mask in word_tokens(run.encoders, part)]
        for stretch, mask in zip(tokens.split([mask.shape[1] for mask in masks], 1), masks, strict=True):
            yield part, stretch, mask
