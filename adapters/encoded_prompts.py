"""The text encoders' output, on its way to the denoiser."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

COMPARED_CHANNELS = 128


@dataclass(frozen=True)
class EncodedPrompts:
    """A batch of encoded prompts. If their lengths differ, the shorter are padded on the right."""

    tokens: torch.Tensor  # [n, length, width]
    mask: torch.Tensor  # [n, length], true for the tokens that the denoiser attends to
    pooled: torch.Tensor | None = None  # [n, width], in the families that have a pooled embedding

    @classmethod
    def unmasked(cls, tokens: torch.Tensor, pooled: torch.Tensor | None = None) -> "EncodedPrompts":
        """Wrap the output of an encoder whose denoiser attends to every token, even to the padding."""
        return cls(tokens, tokens.new_ones(tokens.shape[:2], dtype=torch.bool), pooled)

    @classmethod
    def unpadded(cls, rows: Sequence[torch.Tensor]) -> "EncodedPrompts":
        """Make a batch of prompts [length, width] that each have their own length."""
        masks = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
        return cls(pad_sequence(list(rows), batch_first=True), pad_sequence(masks, batch_first=True))

    @classmethod
    def concat(cls, batches: Sequence["EncodedPrompts"]) -> "EncodedPrompts":
        """Copy several batches into one, which is as long as the longest of them."""
        length = max(batch.length for batch in batches)
        padded = [batch.with_length(length) for batch in batches]
        pooled = [batch.pooled for batch in batches if batch.pooled is not None]
        return cls(
            torch.cat([batch.tokens for batch in padded]),
            torch.cat([batch.mask for batch in padded]),
            torch.cat(pooled) if pooled else None,
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, torch.Tensor]) -> "EncodedPrompts":
        """Rebuild a batch from what `tensors` returned."""
        tokens, pooled = tensors["prompt_embeds"], tensors.get("pooled_prompt_embeds")
        return cls(tokens, tensors["mask"], pooled) if "mask" in tensors else cls.unmasked(tokens, pooled)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the named tensors that a cache stores. A mask that hides nothing is left out."""
        mask = None if self.mask.all() else self.mask
        named = {"prompt_embeds": self.tokens, "mask": mask, "pooled_prompt_embeds": self.pooled}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def present(self) -> torch.Tensor:
        """The mask, plus any masked tokens that are not zero: Chroma's mask only damps those."""
        return self.mask | self.tokens.any(2)

    def rows(self) -> list[torch.Tensor]:
        """Return each prompt's tokens [length, width], without those that are masked."""
        return [tokens[mask] for tokens, mask in zip(self.tokens, self.mask, strict=True)]

    def distinct(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the distinct tokens [m, width], and each token's index [n, length] among them.

        Prompts that begin alike have equal tokens. Those are recognised by a sample of their channels.
        """
        tokens = self.tokens.flatten(0, 1)
        sample = tokens[:, :: max(1, tokens.shape[1] // COMPARED_CHANNELS)].float().cpu()
        places = sample.unique(dim=0, return_inverse=True)[1]
        chosen = places.new_empty(int(places.max()) + 1).scatter_(0, places, torch.arange(len(places)))
        return tokens[chosen], places.view(self.mask.shape).to(tokens.device)

    def __getitem__(self, rows: slice) -> "EncodedPrompts":
        pooled = None if self.pooled is None else self.pooled[rows]
        return EncodedPrompts(self.tokens[rows], self.mask[rows], pooled)

    def to(self, device: str | torch.device) -> "EncodedPrompts":
        pooled = None if self.pooled is None else self.pooled.to(device)
        return EncodedPrompts(self.tokens.to(device), self.mask.to(device), pooled)

    def with_length(self, length: int) -> "EncodedPrompts":
        """Pad the batch to `length` with masked zeros, or cut it to that length."""
        if not (more := length - self.length):
            return self
        return EncodedPrompts(pad(self.tokens, (0, 0, 0, more)), pad(self.mask, (0, more)), self.pooled)

    def split(self, lengths: Sequence[int]) -> list["EncodedPrompts"]:
        """Cut the tokens into consecutive segments, such as SD3's CLIP tokens and its T5 tokens."""
        whole = self.with_length(sum(lengths))
        parts = whole.tokens.split(list(lengths), 1), whole.mask.split(list(lengths), 1)
        return [EncodedPrompts(tokens, mask) for tokens, mask in zip(*parts, strict=True)]


def same_length(
    text: EncodedPrompts, negative: EncodedPrompts | None
) -> tuple[EncodedPrompts, EncodedPrompts | None]:
    """Pad the shorter of the two, for a pipeline that requires it."""
    length = max(text.length, negative.length if negative else 0)
    return text.with_length(length), negative and negative.with_length(length)
