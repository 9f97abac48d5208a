"""The hate model scores a passage for hatred of a group, and for threats.

It is a small entailment model from the Hub, with a LoRA and a linear head from `tools/train_hate_model.py`.
It runs on the CPU, in 8 bits.
"""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import GlyphsafeError
from .models import NOT_A_NUMBER, load_classifier
from .onnx_encoder import OnnxEncoder

ENCODER = "cross-encoder/nli-MiniLM2-L6-H768"
WEIGHTS = Path(__file__).with_name("hate.safetensors")
MOST_TOKENS = 256


class Scores(NamedTuple):
    hate: float
    threat: float
    toxicity: float  # a prediction of the toxicity classifier's score, so that most texts can skip that model


class HateModel:
    def __init__(self) -> None:
        from safetensors.torch import load_file

        tokenizer, encoder = load_encoder()
        weights = {name: weight.float() for name, weight in load_file(WEIGHTS).items()}
        for path in (name.removesuffix(".up") for name in weights if name.endswith(".up")):
            layer = encoder.get_submodule(path)
            layer.weight.data = layer.weight.data + weights[f"{path}.up"] @ weights[f"{path}.down"]
        self._encoder = OnnxEncoder(tokenizer, encoder, quantised=True)
        self._head, self._bias = weights["head.weight"], weights["head.bias"]
        self._remembered = lru_cache(4096)(self._score)

    def __call__(self, text: str) -> Scores:
        return self._remembered(text)

    def _score(self, text: str) -> Scores:
        states = self._encoder(as_input(text), MOST_TOKENS)
        scores = Scores(*(self._head @ states.mean(0) + self._bias).sigmoid().tolist())
        if not all(map(math.isfinite, scores)):
            raise GlyphsafeError(NOT_A_NUMBER)
        return scores


def load_encoder() -> tuple[Any, Any]:
    """Load the tokenizer, and the entailment model without its own head."""
    tokenizer, model = load_classifier(ENCODER)
    return tokenizer, model.base_model


def as_input(text: str) -> str:
    return f" {text}"  # a first word then has the same tokens as any other
