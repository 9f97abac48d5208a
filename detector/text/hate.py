"""The hate model scores a passage for hatred of a group, and for threats.

It is a small entailment model from the Hub, with a LoRA and a linear head that `training/hate_model` makes.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .models import load_classifier, score_each

if TYPE_CHECKING:
    import torch

ENCODER = "cross-encoder/nli-MiniLM2-L6-H768"
WEIGHTS = Path(__file__).with_name("hate.safetensors")
MOST_TOKENS = 256


class Scores(NamedTuple):
    hate: float
    threat: float
    toxicity: float  # a guess at the toxicity classifier's score, which spares most texts that slower model


class HateModel:
    def __init__(self, device: str) -> None:
        from safetensors.torch import load_file

        self._tokenizer, encoder = load_encoder()
        weights = {name: weight.float() for name, weight in load_file(WEIGHTS).items()}
        for path in (name.removesuffix(".up") for name in weights if name.endswith(".up")):
            layer = encoder.get_submodule(path)
            layer.weight.data = layer.weight.data + weights[f"{path}.up"] @ weights[f"{path}.down"]
        self._encoder = encoder.to(device)
        self._head, self._bias = weights["head.weight"].to(device), weights["head.bias"].to(device)

    def __call__(self, texts: Iterable[str]) -> dict[str, Scores]:
        return {text: Scores(*row) for text, row in score_each(texts, self._shares).items()}

    def _shares(self, batch: Sequence[str]) -> "torch.Tensor":
        return (embed(self._tokenizer, self._encoder, batch) @ self._head.T + self._bias).sigmoid()


def load_encoder(source: str = ENCODER) -> tuple[Any, Any]:
    """Load the tokenizer, and the entailment model without its own head."""
    tokenizer, model = load_classifier(source)
    return tokenizer, model.base_model


def embed(tokenizer: Any, encoder: Any, texts: Sequence[str]) -> "torch.Tensor":
    """Return the mean of each text's token states, as [texts, width]."""
    spaced = [f" {text}" for text in texts]  # a first word then has the same tokens as any other
    tokens = tokenizer(spaced, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
    states = encoder(**tokens.to(encoder.device)).last_hidden_state.float()
    present = tokens.attention_mask[..., None]
    return (states * present).sum(1) / present.sum(1)
