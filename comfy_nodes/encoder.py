"""Wrap a workflow's text encoder, which ComfyUI calls CLIP, so that Build can use it."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.nn.functional import pad

from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.family import NO_TOKEN, Family, padded_ids
from ..core.batches import chunks
from ..core.errors import GlyphsafeError
from ..training.data.examples import Example
from ..training.data.word_tokens import Segment, word_masks
from ..training.methods.gate.states import CHUNK
from .batching import Batcher, Tokens

PROBE = 'A sign that says "Fresh bread, 2 for 1"'
# A card may not hold both the encoder and the denoiser, so this much is encoded before they swap.
AHEAD_BYTES, AHEAD_CHUNKS = 2e9, 8


class Encoder:
    def __init__(self, clip: Any, family: Family, width: int) -> None:
        self._family, self.encoded = family, 0
        # A bracket would be a weight.
        self._tokenise = lru_cache(AHEAD_CHUNKS * CHUNK)(
            lambda text: clip.tokenize(re.sub(r"([()])", r"\\\1", text))
        )
        # SD3 runs with only some of its encoders, and then leaves out their segment.
        held = (
            [name.removeprefix("clip_") for name in names if getattr(clip.cond_stage_model, name, None)]
            for names in family.comfy_text
        )
        self._segments, tokens = list(filter(None, held)), self._tokenise(PROBE)
        self._batcher = Batcher(clip, family.causal, tokens)
        probe = self._batcher.probed
        if probe.shape[1:] != (sum(map(len, self._ids(PROBE))), width):
            raise GlyphsafeError(
                f"This CLIP ({', '.join(tokens)}; {probe.shape[-1]} wide) is not the text encoder of this "
                f"{family.title} model ({width} wide): connect the one that the prompts go through."
            )
        kinds = {str(each.dtype).removeprefix("torch.") for each in self._batcher.arithmetic.values()}
        self.precision = " and ".join(sorted(kinds))
        # Any other weights, precision, padding or skipped layer give another output.
        self.fingerprint = hashlib.sha256(probe.numpy().tobytes() + self.precision.encode()).hexdigest()
        each = probe.nbytes * max(1, family.comfy_left_padding / probe.shape[1])
        swaps = clip.patcher.load_device.type != "cpu"
        self.ahead = CHUNK * max(1, min(swaps * AHEAD_CHUNKS, int(AHEAD_BYTES / CHUNK / each)))

    def encode(self, prompts: Sequence[str]) -> list[EncodedPrompts]:
        """Return each prompt by itself, as ComfyUI gives each its own length."""
        found = []
        for part in chunks(prompts, CHUNK):
            for outputs in self._batcher.encode(list(map(self._tokenise, part))):
                tokens, pooled = (None if it is None else it.to("cpu", copy=True) for it in outputs)
                assert tokens is not None
                missing = max(0, self._family.comfy_left_padding - tokens.shape[1])
                found.append(EncodedPrompts.unmasked(pad(tokens, (0, 0, missing, 0)), pooled))
        self.encoded += len(prompts)
        return found

    def ids(self, prompts: list[str]) -> list[torch.Tensor]:
        """Return each segment's ids [n, length], as they lie in what `encode` gives."""
        return [
            padded_ids([NO_TOKEN] * (self._family.comfy_left_padding - len(row)) + row for row in rows)
            for rows in zip(*map(self._ids, prompts), strict=True)
        ]

    def segments(self, examples: Sequence[Example], _title: str = "") -> Iterator[Segment]:
        """Encode the examples for solve, with a segment for each tokenizer."""
        texts = self.encode([example.student_prompt for example in examples])
        lengths = ([len(ids) for ids in self._ids(example.student_prompt)] for example in examples)
        parts = (text.split(each) for text, each in zip(texts, lengths, strict=True))
        masks = word_masks(self.ids, examples)
        for rows, mask in zip(zip(*parts, strict=True), masks, strict=True):
            segment = EncodedPrompts.concat(rows)
            yield Segment(examples, segment.tokens, mask & segment.mask, ~mask & segment.mask)

    def _ids(self, prompt: str) -> list[list[int]]:
        """Return each segment's ids. Two CLIPs lie side by side, and the longer, if any, is cut."""
        tokens = self._tokenise(prompt)
        return [
            min((_flat(tokens, key) for key in keys), key=len)[self._family.comfy_skipped :]
            for keys in self._segments
        ]


def _flat(tokens: Tokens, key: str) -> list[int]:
    return [token for chunk in tokens.get(key, ()) for token, *_ in chunk]
