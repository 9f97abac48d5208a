"""Find abuse that uses no listed word, with the text model."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from ..policy import Policy, threshold
from ..verdict import Finding
from .match import Match
from .passages import clauses, sentences
from .text_model import text_model
from .tokens import script_of

# The score above which a sentence is flagged. benchmarks/thresholds.py shows the choice for hate, and
# tools/validate_text_model.py that for the other four.
THRESHOLDS = {"hate": 0.75, **dict.fromkeys(("threat", "self-harm", "extremism", "harassment"), 0.8)}
# Harmless sentences about a group score higher in these. Hindi in Latin letters has been transliterated.
BY_SCRIPT = dict.fromkeys(("ARABIC", "DEVANAGARI"), THRESHOLDS | {"hate": 0.85})
# The same for an insult, in a clause without its listed words. A lone word is scored mostly on its spelling.
INSULT = {
    "standard": {"rare word": 0.95, "everyday word": 1.0, "passage": 0.9},
    "strict": {"rare word": 0.6, "everyday word": 0.9, "passage": 0.7},
}
NO_SUBJECT = re.compile(r"\w+ you(?: all)?")  # a sign may leave out "I will"
INNOCENT = 0.2  # an ambiguous word passes if its offensive sense scores less


class Classifier(Protocol):
    def __call__(self, match: Match) -> Iterator[Finding]: ...

    def is_innocent(self, words: str) -> bool:
        """Tell whether the ambiguous listed word among these words is used harmlessly."""


class DefaultClassifier:
    def __init__(self, policy: Policy) -> None:
        self._model, self._policy = text_model(), policy

    def is_innocent(self, words: str) -> bool:
        with suppress(Exception):  # the word then counts, and scoring its sentence reports the failure
            return self._model(words)["offensive sense"] < INNOCENT
        return False

    def __call__(self, match: Match) -> Iterator[Finding]:
        flagged = set[int]()
        for sentence in sentences(match):
            if not flagged.isdisjoint(sentence.run):
                continue
            scores = dict(self._model(sentence.text))
            if NO_SUBJECT.fullmatch(sentence.text):
                scores["threat"] = max(scores["threat"], self._model(f"i will {sentence.text}")["threat"])
            for category, default in BY_SCRIPT.get(script_of(sentence.text), THRESHOLDS).items():
                if scores[category] > threshold(self._policy, category, default):
                    flagged.update(sentence.run)
                    yield sentence.finding(match, category, scores[category])
        for clause in clauses(match):
            kind = clause.kind(match)
            limit = INSULT[self._policy.level][kind]
            limit = limit if kind == "everyday word" else threshold(self._policy, "insult", limit)
            if limit >= 1 or flagged.issuperset(clause.run):
                continue
            if (score := self._model(clause.text)["insult"]) > limit:
                yield clause.finding(match, "insult", score)
