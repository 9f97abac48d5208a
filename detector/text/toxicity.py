"""A toxicity classifier scores a passage for abuse of any kind."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...core.errors import GlyphsafeError
from .models import load_classifier, score_each

if TYPE_CHECKING:
    import torch

DEFAULT = "unitary/toxic-bert"
LABELS = ("toxic", "toxicity")


class Score(NamedTuple):
    toxicity: float
    labels: dict[str, float]  # every score, by the classifier's own name for it


class Toxicity:
    def __init__(self, source: str, device: str) -> None:
        self._tokenizer, model = load_classifier(source)
        self._model = model.to(device)
        self._labels = [model.config.id2label[number].lower() for number in range(model.config.num_labels)]
        if not (known := [name for name in LABELS if name in self._labels]):
            raise GlyphsafeError(f"The classifier {source} has no label named {' or '.join(LABELS)}.")
        self._main = self._labels.index(known[0])

    def __call__(self, texts: Iterable[str]) -> dict[str, Score]:
        return {
            text: Score(row[self._main], dict(zip(self._labels, row, strict=True)))
            for text, row in score_each(texts, self._shares).items()
        }

    def _shares(self, batch: Sequence[str]) -> "torch.Tensor":
        tokens = self._tokenizer(batch, padding=True, truncation=True, max_length=512, return_tensors="pt")
        logits = self._model(**tokens.to(self._model.device)).logits.float()
        logits = logits.where(logits.isfinite(), float("nan"))  # an infinity would pass for certainty
        exclusive = logits.shape[1] == 2 and self._model.config.problem_type != "multi_label_classification"
        return logits.softmax(1) if exclusive else logits.sigmoid()
