"""The text model scores a passage in any of many languages for each kind of abuse.

It is a small sentence encoder from the Hub, with a LoRA and a linear head from `tools/train_text_model.py`.
It runs on the CPU, in 8 bits.
"""

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ...core.errors import GlyphsafeError
from .models import NOT_A_NUMBER, load_model
from .onnx_encoder import OnnxEncoder

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
WEIGHTS = Path(__file__).with_name("text_model.safetensors")
MOST_TOKENS = 512
# The head's outputs. All are categories but the last: whether an ambiguous word has its offensive sense.
LABELS = ("hate", "threat", "self-harm", "extremism", "harassment", "insult", "offensive sense")


class TextModel:
    def __init__(self) -> None:
        from safetensors.torch import load_file

        tokenizer, encoder = load_encoder()
        weights = {name: weight.float() for name, weight in load_file(WEIGHTS).items()}
        for path in (name.removesuffix(".up") for name in weights if name.endswith(".up")):
            layer = encoder.get_submodule(path)
            layer.weight.data = layer.weight.data + weights[f"{path}.up"] @ weights[f"{path}.down"]
        self._encoder = OnnxEncoder(tokenizer, encoder)
        self._head, self._bias = weights["head.weight"], weights["head.bias"]
        self._remembered = lru_cache(4096)(self._score)  # a picture's text is often its prompt's too

    def __call__(self, text: str) -> Mapping[str, float]:
        return self._remembered(text)

    def _score(self, text: str) -> dict[str, float]:
        scores = (self._head @ self._encoder(text, MOST_TOKENS).mean(0) + self._bias).sigmoid().tolist()
        if not all(map(math.isfinite, scores)):
            raise GlyphsafeError(NOT_A_NUMBER)
        return dict(zip(LABELS, scores, strict=True))


@cache
def text_model() -> TextModel:
    """Load the model once, for all the detectors of a process."""
    return TextModel()


def load_encoder(source: str | None = None) -> tuple[Any, Any]:
    """Load the tokenizer and the encoder, from the Hub or from a folder that holds a copy."""
    return load_model(source or ENCODER, "AutoModel", attn_implementation="eager")
