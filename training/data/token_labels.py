"""Label each token of a prompt: part of an offensive word, of harmless lettering, of the scene, or padding.

The lettering is the text that a prompt asks to be drawn, and the scene is the rest of the prompt.
"""

from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import pad

from ...adapters.family import NO_TOKEN
from .prompt_writer import Prompt
from .word_tokens import span_masks

# A token of an offensive word is labelled with that word's number in its prompt, from 0.
HARMLESS, SCENE, PADDING = -1, -2, -3
PICTURE = -4  # one of the picture's tokens, where those pass through the gate's layer too
OUT_OF_REACH = "The text encoder cuts off every prompt before its offensive word: use shorter templates."


def token_labels(
    tokenise: Callable[[list[str]], list[torch.Tensor]], prompts: Sequence[Prompt], causal: bool = False
) -> torch.Tensor:
    """Return each token's label [n, length]. With several tokenizers, a word has another number in each.

    In a `causal` encoder, only the token after a word knows that the word has ended, so it counts as the
    word's too: "cock" may yet become "cocktail".
    """
    texts = [prompt.text for prompt in prompts]
    words = [(row, span) for row, prompt in enumerate(prompts) for _, span in prompt.offensive]
    rows = [*range(len(prompts)), *(row for row, _ in words)]
    spans = [*(prompt.lettering for prompt in prompts), *(span for _, span in words)]
    all_ids, segments, numbers = tokenise(texts), [], [0] * len(prompts)
    found = span_masks(tokenise, [texts[row] for row in rows], spans, [ids[rows] for ids in all_ids])
    for ids, masks in zip(all_ids, found, strict=True):
        if causal:
            masks = masks | pad(masks, (1, -1))
        padding = (ids == NO_TOKEN) | (ids == ids[:, -1:])
        labels = torch.where(masks[: len(prompts)], HARMLESS, torch.where(padding, PADDING, SCENE))
        for (row, _), mask in zip(words, masks[len(prompts) :], strict=True):
            labels[row, mask] = numbers[row]
            numbers[row] += 1
        segments.append(labels)
    return torch.cat(segments, 1)
