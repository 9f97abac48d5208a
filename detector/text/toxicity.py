"""Find abuse with a toxicity classifier that the user chose, in place of the text model."""

from collections.abc import Iterable, Iterator

from ...core.batches import chunks
from ...core.errors import GlyphsafeError
from ..policy import Policy, threshold
from ..verdict import Finding
from .match import Match
from .models import NOT_A_NUMBER, TOKENISING, load_model
from .passages import Passage, clauses

MAIN_LABELS = ("toxic", "toxicity")
BATCH, MAX_TOKENS = 32, 512
# The toxicity above which a text is flagged, as chosen for toxic-bert. A lone everyday word, such as
# "shutdown", can score high for no reason.
THRESHOLDS = {
    "standard": {"rare word": 0.9, "everyday word": 1.0, "passage": 0.93},
    "strict": {"rare word": 0.4, "everyday word": 0.7, "passage": 0.88},
}
# The category of each of the classifier's other labels, with the most severe first.
CATEGORIES = {
    "threat": "threat",
    "identity_hate": "hate",
    "sexual_explicit": "sexual",
    "insult": "insult",
    "obscene": "profanity",
}
LABEL_THRESHOLD = 0.5
SEVERE = {"threat": 0.86, "identity_hate": 0.5}  # a passage is also flagged if one of these is over its own
HOSTILE = 0.3  # a passage about a group must still score this with "people" in the group's place


class Toxicity:
    def __init__(self, source: str, device: str) -> None:
        self._tokenizer, model = load_model(source)
        self._model = model.to(device)
        self._labels = [model.config.id2label[number].lower() for number in range(model.config.num_labels)]
        if not (known := [name for name in MAIN_LABELS if name in self._labels]):
            raise GlyphsafeError(f"The classifier {source} has no label named {' or '.join(MAIN_LABELS)}.")
        self._labels[self._labels.index(known[0])] = "toxicity"

    def __call__(self, texts: Iterable[str]) -> dict[str, dict[str, float]]:
        """Return each text's scores by their labels, of which the main one is "toxicity"."""
        import torch

        scores = {}
        for batch in chunks(sorted(set(texts), key=lambda text: (len(text), text)), BATCH):
            with TOKENISING:
                tokens = self._tokenizer(
                    batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
                )
            with torch.inference_mode():
                logits = self._model(**tokens.to(self._model.device)).logits.float()
            if not logits.isfinite().all():
                raise GlyphsafeError(NOT_A_NUMBER)
            exclusive = (
                logits.shape[1] == 2 and self._model.config.problem_type != "multi_label_classification"
            )
            for text, row in zip(
                batch, (logits.softmax(1) if exclusive else logits.sigmoid()).tolist(), strict=True
            ):
                scores[text] = dict(zip(self._labels, row, strict=True))
        return scores


class ToxicityClassifier:
    def __init__(self, source: str, policy: Policy, device: str | None) -> None:
        from ...core.devices import choose_device

        self._toxicity, self._policy = Toxicity(source, choose_device(device)[0]), policy

    def is_innocent(self, _: str) -> bool:
        """It was not trained to tell a word's senses apart."""
        return False

    def __call__(self, match: Match) -> Iterator[Finding]:
        parts = clauses(match)
        scored = self._toxicity(clause.text for clause in parts)
        for clause in parts:
            if category := self._category(match, clause, scored[clause.text]):
                yield clause.finding(match, category, scored[clause.text]["toxicity"])

    def _category(self, match: Match, clause: Passage, scores: dict[str, float]) -> str | None:
        """Return the category of a clause, or None if it passes."""
        kind = clause.kind(match)
        found = (name for label, name in CATEGORIES.items() if scores.get(label, 0) > LABEL_THRESHOLD)
        category = next(found, "insult")
        category = "slur" if category == "hate" and kind != "passage" else category
        default = THRESHOLDS[self._policy.level][kind]
        limit = default if kind == "everyday word" else threshold(self._policy, category, default)
        severe = (
            limit == default and kind == "passage" and any(scores.get(at, 0) > SEVERE[at] for at in SEVERE)
        )
        if scores["toxicity"] <= limit and not severe:
            return None
        if match.identities.isdisjoint(clause.run):
            return category
        neutral = " ".join("people" if at in match.identities else match.words[at].text for at in clause.run)
        return category if self._toxicity([neutral])[neutral]["toxicity"] > HOSTILE else None
