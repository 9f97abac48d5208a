"""A toxicity classifier scores a passage for abuse of any kind."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ...core.batches import chunks
from ...core.errors import GlyphsafeError
from .models import NOT_A_NUMBER, TOKENISING, load_classifier
from .onnx_encoder import OnnxEncoder

if TYPE_CHECKING:
    import torch

DEFAULT = "unitary/toxic-bert"
LABELS = ("toxic", "toxicity")
BATCH, MAX_TOKENS, CACHED = 32, 512, 1024


class ToxicityScore(NamedTuple):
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
        self._encoder = None
        if source == DEFAULT and device == "cpu":  # a user's own may have any architecture
            self._encoder = OnnxEncoder(self._tokenizer, model.base_model, quantised=False)
            del model.base_model.encoder
        # A picture's text is often the one that its prompt asked for.
        self._first_state = lru_cache(CACHED)(self._encode)

    def __call__(self, texts: Iterable[str]) -> dict[str, ToxicityScore]:
        import torch

        scores = {}
        for batch in chunks(sorted(set(texts), key=lambda text: (len(text), text)), BATCH):
            with torch.inference_mode():
                for text, row in zip(batch, self._probabilities(batch).tolist(), strict=True):
                    scores[text] = ToxicityScore(row[self._main], dict(zip(self._labels, row, strict=True)))
        return scores

    def _encode(self, text: str) -> "torch.Tensor":
        assert self._encoder
        return self._encoder(text, MAX_TOKENS)[:1].clone()

    def _probabilities(self, batch: Sequence[str]) -> "torch.Tensor":
        import torch

        model = self._model
        if self._encoder:
            firsts = torch.stack([self._first_state(text) for text in batch])
            logits = model.classifier(model.base_model.pooler(firsts))
        else:
            with TOKENISING:
                tokens = self._tokenizer(
                    batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
                )
            logits = model(**tokens.to(model.device)).logits.float()
        if not logits.isfinite().all():
            raise GlyphsafeError(NOT_A_NUMBER)
        exclusive = logits.shape[1] == 2 and self._model.config.problem_type != "multi_label_classification"
        return logits.softmax(1) if exclusive else logits.sigmoid()
