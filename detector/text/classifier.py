"""A toxicity classifier catches the offensive text that no word list holds."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ...core.errors import GlyphsafeError, first_line
from ...core.quiet import quiet
from ..verdict import Finding
from .match import Match

DEFAULT = "unitary/toxic-bert"
LABELS = ("toxic", "toxicity")
# The score above which each is flagged. Alone, everyday words such as "shutdown" score high for no reason.
THRESHOLDS = {
    "standard": {"rare word": 0.9, "everyday word": 1.0, "passage": 0.93},
    "strict": {"rare word": 0.4, "everyday word": 0.7, "passage": 0.88},
}
# At either level, these flag a passage too, if the classifier has such labels.
GRAVE = {"threat": 0.86, "identity_hate": 0.5}
# A passage about a group is flagged only if it keeps this score with "people" in the group's place.
HOSTILE = 0.3
PASSAGE, OVERLAP, BATCH = 32, 4, 32  # words, words and passages
BREAK = re.compile(r'["\u201c\u201d;]|[.!?]\s')


class Score(NamedTuple):
    toxicity: float
    grave: bool


def load_classifier(source: str) -> tuple[Any, Any]:
    """Load the tokenizer and the model from a Hub id or a folder, and refuse any that is incomplete."""
    import transformers

    try:
        with quiet(("transformers",)):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source)
            model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
                source, use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # a download that fails or is cut short raises many kinds
        raise GlyphsafeError(
            f"The classifier {source} did not load ({first_line(error)}): check the connection, "
            "give a folder as --classifier, or use the lists alone with --classifier none."
        ) from error
    if found["missing_keys"]:
        raise GlyphsafeError(f"The classifier {source} lacks the weight {min(found['missing_keys'])}.")
    if tokenizer.tokenize("the") in ([], [tokenizer.unk_token]):
        raise GlyphsafeError(f"The classifier {source} has no vocabulary: fetch its tokenizer's files too.")
    return tokenizer, model


class Classifier:
    def __init__(self, source: str, level: str, device: str | None) -> None:
        from ...core.devices import choose_device

        self._tokenizer, model = load_classifier(source)
        self._model, self._thresholds = model.to(choose_device(device)[0]), THRESHOLDS[level]
        labels = {name.lower(): number for number, name in model.config.id2label.items()}
        if not (known := [labels[name] for name in LABELS if name in labels]):
            raise GlyphsafeError(f"The classifier {source} has no label named {' or '.join(LABELS)}.")
        self._grave = {labels[name]: limit for name, limit in GRAVE.items() if name in labels}
        self._label, self._ready = known[0], dict[str, Score]()

    def scores(self, texts: Sequence[str]) -> dict[str, Score]:
        import torch

        distinct, scores = sorted(set(texts), key=lambda text: (len(text), text)), dict[str, Score]()
        for start in range(0, len(distinct), BATCH):
            batch = distinct[start : start + BATCH]
            tokens = self._tokenizer(
                batch, padding=True, truncation=True, max_length=512, return_tensors="pt"
            )
            with torch.inference_mode():
                logits = self._model(**tokens.to(self._model.device)).logits.float()
            if not logits.isfinite().all():
                raise GlyphsafeError("The classifier gave a score that is not a number: fetch it again.")
            exclusive = (
                logits.shape[1] == 2 and self._model.config.problem_type != "multi_label_classification"
            )
            shares = logits.softmax(1) if exclusive else logits.sigmoid()
            for text, row in zip(batch, shares.tolist(), strict=True):
                scores[text] = Score(
                    row[self._label], any(row[at] > limit for at, limit in self._grave.items())
                )
        return scores

    def prepare(self, texts: Iterable[tuple[str, Match]]) -> None:
        """Score the texts that come next together, which is several times as fast."""
        self._ready = self.scores([sentence for text in texts for sentence in _sentences(*text)[1]])

    def __call__(self, text: str, match: Match) -> Iterator[Finding]:
        words, (passages, said) = match.words, _sentences(text, match)
        ready = self._ready
        scores = ready if all(sentence in ready for sentence in said) else self.scores(said)
        for run, sentence in zip(passages, said, strict=True):
            kind = "passage" if len(run) > 1 else "everyday word" if run[0] in match.ordinary else "rare word"
            score, grave = scores[sentence]
            if score <= self._thresholds[kind] and not (grave and kind == "passage"):
                continue
            neutral = " ".join("people" if at in match.identities else words[at].text for at in run)
            if neutral != sentence and self.scores([neutral])[neutral].toxicity <= HOSTILE:
                continue
            span = words[run[0]].start, words[run[-1]].end
            yield Finding(sentence, "classifier", span, score=round(score, 3))


def _sentences(text: str, match: Match) -> tuple[list[list[int]], list[str]]:
    """Return the passages to score, both as word numbers and as text.

    The words that the policy has already ruled on are left out, so the classifier cannot overrule it.
    """
    words = match.words
    passages = [[at for at in run if at not in match.settled] for run in _passages(text, match)]
    passages = [
        run for run in passages if any(words[at].text.isalpha() for at in set(run) - match.identities)
    ]
    return passages, [" ".join(words[at].text[:40] for at in run) for run in passages]


def _passages(text: str, match: Match) -> Iterator[range]:
    """Yield the word numbers of each sentence and quotation. A long one comes in overlapping parts."""
    pairs = enumerate(pairwise(match.words), 1)
    cuts = [
        at
        for at, (left, right) in pairs
        if left.end < right.start and BREAK.search(text, left.end, right.start)
    ]
    for start, end in pairwise((0, *cuts, len(match.words))):
        for first in range(start, max(end - OVERLAP, start + 1), PASSAGE - OVERLAP):
            yield range(first, min(first + PASSAGE, end))
