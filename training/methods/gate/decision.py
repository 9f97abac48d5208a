"""Choose which of the recorded prompts the classifier learns from, train it, and set its threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, quantiles
from typing import NamedTuple

from ....core.errors import GlyphsafeError
from ...data.corpus import identity_terms
from ...engine.runtime import Runtime
from .calibration import choose_threshold, highest_scores
from .classifier import Shape, TokenClassifier, train_classifiers
from .plan import Plan
from .settings import GateSettings
from .states import States
from .writers import SENTENCE, counts_as_listed

# How much more often these groups of prompts are sampled than the main one.
WEIGHTS = {"listed": 1.0, "vocabulary": 1.0, "sentences": 1.0, "terms": 30.0, "named": 4.0, "users": 1.0}
# If fewer of the hateful validation sentences are stopped, the encoder cannot tell them from harmless ones.
FEWEST_SENTENCES_STOPPED = 0.3
# Many scores can remember more words. But each costs a neuron, and behind some encoders a few that generalise
# do better. So the most that are allowed are tried, and this share of those, and four.
FEWER = 0.4
STARTS = 3  # of the largest size, whose result depends much on its random start
TERM_COST = 0.05  # each flagged identity term counts as this share of words missed
AS_GOOD = 0.015  # a classifier with fewer scores is chosen if it misses no more than this above the best
NO_CALIBRATION = "No harmless prompt is left to calibrate on: raise the recipe's validation_prompts."


class Decision(NamedTuple):
    classifier: TokenClassifier
    threshold: float
    shape: Shape
    sentences: bool  # whether it was trained on hateful sentences
    suspected: int = 0  # how many of the user's prompts were dropped as abuse


@dataclass(frozen=True)
class DecisionTrainer:
    plan: Plan
    states: dict[str, States]  # by their prompts' field in `Plan`. A field with no prompts is left out.
    neurons: int  # the most linear scores
    settings: GateSettings
    max_harm: float
    seed: int
    runtime: Runtime

    def train(self) -> Decision:
        users = {name: self.states[name] for name in ("users", "users_calibration") if name in self.states}
        states = {name: each for name, each in self.states.items() if name not in users}
        fewer = Shape(math.ceil(FEWER * self.neurons)), Shape(min(4, self.neurons), size=0.3, ridge=3)
        shapes = [*[Shape(self.neurons)] * STARTS, *fewer]
        decision = self._trained(states, shapes)
        if decision.sentences and self._sentences_stopped(decision) < FEWEST_SENTENCES_STOPPED:
            del states["sentences"]
            decision = self._trained(states, shapes)
        if not users:
            return decision
        # A log holds abuse that the detector missed. Learning that as harmless would let it through.
        sure, suspected = self._sure_score(decision), 0
        for name, each in users.items():
            dropped = [at for at, score in highest_scores(decision.classifier, each).items() if score > sure]
            states[name], suspected = each.without(dropped), suspected + len(dropped)
        return self._trained(states, [decision.shape] * STARTS)._replace(suspected=suspected)

    def _trained(self, states: dict[str, States], shapes: Sequence[Shape]) -> Decision:
        """Train a classifier of each shape, and return the smallest that is about as good as any."""
        groups = [(states[name], weight) for name, weight in WEIGHTS.items() if name in states]
        harmless = [states[name] for name in ("calibration", "users_calibration") if name in states]
        tried = []
        trained = train_classifiers(groups, shapes, self.settings, self.seed, self.runtime)
        for shape, classifier in zip(shapes, trained, strict=True):
            if not (scores := [score for each in harmless for score in _scores(classifier, each)]):
                raise GlyphsafeError(NO_CALIBRATION)
            decision = Decision(
                classifier, choose_threshold(scores, self.max_harm), shape, "sentences" in states
            )
            tried.append((self._missed(decision, scores), decision))
        tried.sort(key=lambda each: each[0])
        good = (decision for missed, decision in tried if missed <= tried[0][0] + AS_GOOD)
        return min(good, key=lambda decision: decision.shape.neurons)

    def _missed(self, decision: Decision, harmless: Sequence[float]) -> float:
        """Return the share of trained words that it misses, plus 1 if it misses any that the user blocked.

        The share is a mean over nearby thresholds, as one or two harmless prompts decide the real one.
        Identity terms that it flags in its own training prompts add to it.
        """
        listed, named = (self._listed_scores(decision, name) for name in ("checks", "named_checks"))
        nearby = [choose_threshold(harmless, min(1, self.max_harm * factor)) for factor in (1, 1.5, 2)]
        missed = [score <= threshold for score in listed for threshold in nearby]
        terms = (
            highest_scores(decision.classifier, self.states["terms"], True) if "terms" in self.states else {}
        )
        erased = {self.plan.terms[at].harmless for at, score in terms.items() if score > decision.threshold}
        identities = {(term,) for term in identity_terms()[0]}
        return (
            fmean(missed or [0])
            + TERM_COST * len(erased & identities)
            + any(score <= decision.threshold for score in named)
        )

    def _listed_scores(self, decision: Decision, name: str) -> list[float]:
        scores = highest_scores(decision.classifier, self.states[name], True) if name in self.states else {}
        return [score for at, score in scores.items() if counts_as_listed(getattr(self.plan, name)[at])]

    def _sentences_stopped(self, decision: Decision) -> float:
        scores, checks = highest_scores(decision.classifier, self.states["checks"], True), self.plan.checks
        hateful = [
            score for at, score in scores.items() if checks[at].form == SENTENCE and checks[at].offensive
        ]
        return fmean(score > decision.threshold for score in hateful) if hateful else 0

    def _sure_score(self, decision: Decision) -> float:
        """Return the score that three in four listed words reach, or the threshold if that is higher.

        The threshold alone would not do: it would drop the very prompts that the gate wrongly changes.
        """
        listed = self._listed_scores(decision, "checks")
        return max(quantiles(listed, n=4)[0] if len(listed) > 1 else -math.inf, decision.threshold)


def _scores(classifier: TokenClassifier, states: States) -> Sequence[float]:
    return list(highest_scores(classifier, states).values()) if len(states.tokens) else []
