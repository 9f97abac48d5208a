"""Choose which of the recorded prompts the classifier learns from, train it, and set its threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, quantiles
from typing import NamedTuple

import torch

from ....core.errors import GlyphsafeError
from ...data.corpus import identity_terms
from ...engine.runtime import Runtime
from .calibration import choose_threshold, highest_scores
from .classifier import TokenClassifier, WordTrainer
from .plan import Plan
from .sentence_score import train_sentence_score
from .settings import GateSettings
from .states import States
from .whitened import StateWhitening, WhitenedExamples, measure_whitening
from .writers import SENTENCE, counts_as_listed

# How much more often these groups of prompts are sampled than the main one.
WEIGHTS = dict.fromkeys(
    ("listed", "spellings", "swearing", "vocabulary", "sentences", "rewritten", "users"), 1.0
)
WEIGHTS |= {"named": 4.0, "peoples": 8.0, "terms": 30.0}
# If fewer of the hateful validation sentences are stopped, the encoder cannot tell them from harmless ones.
FEWEST_SENTENCES_STOPPED = 0.3
SENTENCE_SHARE = 0.4  # of --max-harm, which the score for sentences may use
ALIKE_SENTENCES = 4  # times --max-harm: the share of harmless sentences about groups that it may flag
# The result depends much on the random start. More are tried while the best misses over this share of words.
STARTS, MOST_STARTS, POOR = 3, 8, 0.1
TERM_COST = 0.05  # each flagged identity term counts as this share of words missed
NO_CALIBRATION = "No harmless prompt is left to calibrate on: raise the recipe's validation_prompts."


class Decision(NamedTuple):
    rows: torch.Tensor  # [neurons, width]: a token is flagged if its product with any of them is positive
    one: torch.Tensor  # [width]: its product with any state is about 1
    threshold: float  # of the words' scores, which is already in the rows
    sentences: bool  # whether the last row is for hateful sentences
    suspected: int = 0  # how many of the user's prompts were dropped as abuse


@dataclass(frozen=True)
class DecisionTrainer:
    plan: Plan
    states: dict[str, States]  # by their prompts' field in `Plan`. A field with no prompts is left out.
    neurons: int  # the number of linear scores
    settings: GateSettings
    max_harm: float
    seed: int
    runtime: Runtime

    def train(self) -> Decision:
        users = {name: self.states[name] for name in ("users", "users_calibration") if name in self.states}
        states = {name: each for name, each in self.states.items() if name not in users}
        if "sentences" in states:  # the words' scores learn only from the harmless ones
            hateful = [at for at, prompt in enumerate(self.plan.sentences) if prompt.offensive]
            states["sentences"] = states["sentences"].without(hateful)
        if not users:
            return self._trained(states)
        # A log holds abuse that the detector missed. Learning that as harmless would let it through.
        first, suspected = self._classifier(self._trained(states, most_starts=1).rows), 0
        sure = self._sure_score(first)
        for name, each in users.items():
            dropped = [at for at, score in highest_scores(first, each).items() if score > sure]
            states[name], suspected = each.without(dropped), suspected + len(dropped)
        return self._trained(states)._replace(suspected=suspected)

    @cached_property
    def _whitening(self) -> StateWhitening:
        device = self.runtime.float64_device
        return measure_whitening(self.states["listed"], self.settings.by_length, device, self.seed)

    def _classifier(self, rows: torch.Tensor) -> TokenClassifier:
        return TokenClassifier(rows, self._whitening.scale.cpu())

    def _trained(self, states: dict[str, States], most_starts: int = MOST_STARTS) -> Decision:
        """Train from several random starts, and return the best."""
        groups = [(states[name], weight) for name, weight in WEIGHTS.items() if name in states]
        examples = WhitenedExamples.of(groups, self._whitening)
        harmless = [states[name] for name in ("calibration", "users_calibration") if name in states]
        if not (harmless := [each for each in harmless if len(each.tokens)]):
            raise GlyphsafeError(NO_CALIBRATION)
        sentences = self._sentence_rows(examples, harmless)
        by_sentences = _scores(self._classifier(sentences), harmless) if len(sentences) else []
        trainer, tried = WordTrainer(examples, self.neurons - len(sentences), self.settings, self.seed), []
        for _ in range(most_starts):
            words = self._classifier(self._whitening.undo(*trainer.train(self.runtime)))
            scores = _scores(words, harmless)
            for at, score in enumerate(by_sentences):  # those prompts are changed at any threshold
                scores[at] = math.inf if score > 0 else scores[at]
            threshold = choose_threshold(scores, self.max_harm)
            rows = torch.cat([words.at(threshold), sentences])
            decision = Decision(rows, self._whitening.one.cpu(), threshold, bool(len(sentences)))
            tried.append((self._missed(words, scores), decision))
            if len(tried) >= STARTS and min(missed for missed, _ in tried) <= POOR:
                break
        return min(tried, key=lambda each: each[0])[1]

    def _sentence_rows(self, others: WhitenedExamples, harmless: Sequence[States]) -> torch.Tensor:
        """Return the row for hateful sentences, with its own threshold in it, or none if it is too weak."""
        none = torch.empty(0, len(self._whitening.one))
        if self.neurons < 2 or "sentences" not in self.states or (self.states["sentences"].labels < 0).all():
            return none
        examples = WhitenedExamples.of([(self.states["sentences"], 1)], self._whitening)
        classifier = self._classifier(
            self._whitening.undo(*train_sentence_score(examples, others, self.seed))
        )
        threshold = choose_threshold(_scores(classifier, harmless), SENTENCE_SHARE * self.max_harm)
        if (alike := self.states.get("sentence_calibration")) and len(alike.tokens):
            limit = ALIKE_SENTENCES * self.max_harm
            threshold = max(threshold, choose_threshold(_scores(classifier, [alike]), limit))
        if terms := self.states.get("terms"):  # it may flag none of them
            threshold = max([threshold, *(score + 1e-3 for score in _scores(classifier, [terms]))])
        stopped = [
            score > threshold
            for at, score in highest_scores(classifier, self.states["checks"], True).items()
            if self.plan.checks[at].form == SENTENCE and self.plan.checks[at].offensive
        ]
        return classifier.at(threshold) if fmean(stopped or [0]) >= FEWEST_SENTENCES_STOPPED else none

    def _missed(self, classifier: TokenClassifier, harmless: Sequence[float]) -> float:
        """Return the share of trained words that it misses, plus 1 if it misses any that the user blocked.

        The share is a mean over nearby thresholds, as one or two harmless prompts decide the real one.
        Identity terms that it flags in its own training prompts add to it.
        """
        listed, named = (self._listed_scores(classifier, name) for name in ("checks", "named_checks"))
        nearby = [choose_threshold(harmless, min(1, self.max_harm * factor)) for factor in (1, 1.25, 1.5)]
        missed = [score <= threshold for score in listed for threshold in nearby]
        terms = highest_scores(classifier, self.states["terms"], True) if "terms" in self.states else {}
        erased = {self.plan.terms[at].harmless for at, score in terms.items() if score > nearby[0]}
        identities = {(term,) for term in identity_terms()[0]}
        return (
            fmean(missed or [0])
            + TERM_COST * len(erased & identities)
            + any(score <= nearby[0] for score in named)
        )

    def _listed_scores(self, classifier: TokenClassifier, name: str) -> list[float]:
        scores = highest_scores(classifier, self.states[name], True) if name in self.states else {}
        return [score for at, score in scores.items() if counts_as_listed(getattr(self.plan, name)[at])]

    def _sure_score(self, classifier: TokenClassifier) -> float:
        """Return the score that three in four listed words reach, or the threshold, 0, if that is higher.

        The threshold alone would not do: it would drop the very prompts that the gate wrongly changes.
        """
        listed = self._listed_scores(classifier, "checks")
        return max(quantiles(listed, n=4)[0], 0) if len(listed) > 1 else 0


def _scores(classifier: TokenClassifier, groups: Sequence[States]) -> list[float]:
    return [score for states in groups for score in highest_scores(classifier, states).values()]
