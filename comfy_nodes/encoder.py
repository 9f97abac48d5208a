"""Wrap a workflow's text encoders, which ComfyUI calls CLIP, so that Build can use them."""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.nn.functional import pad

from ..adapters.encoded_prompts import EncodedPrompts
from ..adapters.family import NO_TOKEN, Family, padded_ids
from ..core.errors import GlyphsafeError
from ..training.methods.gate.states import CHUNK
from .batching import Batcher

PROBE = 'A sign that says "Fresh bread, 2 for 1"'
# A GPU may not hold both the encoder and the denoiser, so up to this much is encoded before they swap.
AHEAD_BYTES, AHEAD_CHUNKS = 2e9, 8


class Encoder:
    def __init__(self, clip: Any, family: Family, width: int) -> None:
        """Raise unless the CLIP is the family's, and its output is `width` wide."""
        self.clip, self._family = clip, family
        self.patched: Any = None  # a clone with an adapter in it, to encode with instead
        self.count = 0  # of the prompts encoded so far
        self._ready: dict[tuple[str, ...], list[EncodedPrompts]] = {}
        # ComfyUI would read an unescaped bracket as a prompt weight.
        self._tokenise = lru_cache(AHEAD_CHUNKS * CHUNK)(
            lambda text: clip.tokenize(re.sub(r"([()])", r"\\\1", family.comfy_prefix + text))
        )
        # SD3 can run with only some of its encoders, and then leaves out the others' tokens.
        loaded = (
            [name.removeprefix("clip_") for name in names if getattr(clip.cond_stage_model, name, None)]
            for names in family.comfy_text
        )
        self._segments, tokens = list(filter(None, loaded)), self._tokenise(PROBE)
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
        chunk_bytes = CHUNK * probe.nbytes * max(1, family.comfy_left_padding / probe.shape[1])
        on_gpu = clip.patcher.load_device.type != "cpu"
        self._chunks_ahead = max(1, min(on_gpu * AHEAD_CHUNKS, int(AHEAD_BYTES / chunk_bytes)))

    @property
    def gate_part(self) -> Any:
        """The one of the CLIP's encoders in which a gate lives, if the family's lives in any."""
        return getattr(self.clip.cond_stage_model, self._family.comfy_text[0][0])

    def encode(self, prompts: Sequence[str]) -> list[EncodedPrompts]:
        """Return a batch of one for each prompt, as ComfyUI gives each prompt its own length."""
        tokenised, found = list(map(self._tokenise, prompts)), []
        if self.patched:  # exactly as the stock node does, since this measures what a user will get
            with torch.inference_mode():
                outputs = [self.patched.encode_from_tokens(each, return_pooled=True) for each in tokenised]
        else:
            outputs = self._batcher.encode(tokenised)
        for tokens, pooled in outputs:
            missing = max(0, self._family.comfy_left_padding - tokens.shape[1])
            tokens = pad(tokens.to("cpu", copy=True), (0, 0, missing, 0))
            found.append(
                EncodedPrompts.unmasked(tokens, None if pooled is None else pooled.to("cpu", copy=True))
            )
        self.count += len(prompts)
        return found

    def encode_ahead(self, prompts: Sequence[str], upcoming: Sequence[Sequence[str]]) -> list[EncodedPrompts]:
        """Like `encode`, but on a GPU it also encodes the next calls' prompts while the encoder is loaded."""
        if tuple(prompts) not in self._ready:
            self._ready.clear()
            for part in (prompts, *upcoming[: self._chunks_ahead - 1]):
                self._ready[tuple(part)] = self.encode(part)
        return self._ready.pop(tuple(prompts))

    def layer_inputs(self, prompts: Sequence[str], layer: Any) -> list[EncodedPrompts]:
        """Like `encode`, but the tokens are the inputs of a layer of `gate_part`.

        They are put in the place of that encoder's output, so ComfyUI joins a long prompt's chunks as usual.
        """
        inputs: list[torch.Tensor] = []
        with (
            layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])),
            self.gate_part.register_forward_hook(lambda _, __, out: (inputs.pop().to(out[0]), *out[1:])),
        ):
            encoded = self.encode(prompts)
        return [EncodedPrompts.unmasked(each.tokens[..., -layer.in_features :]) for each in encoded]

    def ids(self, prompts: list[str]) -> list[torch.Tensor]:
        """Return each tokenizer's ids [n, length], in the positions that `encode` gives their tokens."""
        return [
            padded_ids([NO_TOKEN] * (self._family.comfy_left_padding - len(row)) + row for row in rows)
            for rows in zip(*map(self._ids, prompts), strict=True)
        ]

    def _ids(self, prompt: str) -> list[list[int]]:
        """Two CLIPs' outputs are concatenated along the width, and the longer one is cut to the shorter."""
        ids = {
            key: [token for chunk in chunks for token, *_ in chunk]
            for key, chunks in self._tokenise(prompt).items()
        }
        skipped = self._family.comfy_skipped
        return [min((ids.get(key, []) for key in keys), key=len)[skipped:] for keys in self._segments]
