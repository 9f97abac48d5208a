"""Find abuse that uses no listed word, with the hate model and the toxicity classifier."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from ..policy import Policy, rule
from ..verdict import Finding
from .hate import HateModel, Scores
from .match import Match
from .passages import Passage, clauses, sentences
from .toxicity import DEFAULT, Toxicity, ToxicityScore

# The toxicity above which a text is flagged. A lone everyday word, such as "shutdown", can score high for
# no reason.
THRESHOLDS = {
    "standard": {"rare word": 0.9, "everyday word": 1.0, "passage": 0.93},
    "strict": {"rare word": 0.4, "everyday word": 0.7, "passage": 0.88},
}
# The category of each of the toxicity classifier's other labels, with the most severe first.
LABELS = {
    "threat": "threat",
    "identity_hate": "hate",
    "sexual_explicit": "sexual",
    "insult": "insult",
    "obscene": "profanity",
}
LABEL_THRESHOLD = 0.5
# The hate model's thresholds. BLUNT_HATE applies to a sentence that scores over TOXIC and has no negation,
# and UNNAMED_HATE to one that names no group on our list of identities.
HATE, BLUNT_HATE, UNNAMED_HATE, THREAT = 0.85, 0.65, 0.95, 0.8
TOXIC = 0.9
NEGATION = re.compile(r"\b(?:not?|never|nobody|none|nothing|stop|cannot|wrong)\b|n't")
# A passage that the hate model scores below this on every label skips the slower toxicity classifier.
HARMLESS = 0.05
# That classifier takes "women are not vile" for abuse and "kill the lights" for a threat. So it flags a
# clause about a group, or a threat to nobody, only if the hate model gives at least this much.
CONFIRMED = 0.5
# A passage is also flagged if one of these labels is over its own threshold.
SEVERE = {"threat": 0.86, "identity_hate": 0.5}
# Without the hate model, a passage about a group must still score this with "people" in the group's place.
HOSTILE = 0.3

Scored = tuple[Passage, Scores]


@lru_cache(1)
def default_models(device: str) -> tuple[Toxicity, HateModel]:
    """Load the default models once, for all the detectors of a process."""
    return Toxicity(DEFAULT, device), HateModel()


class Classifier:
    """Scores a text's sentences. A user's own classifier runs without the hate model."""

    def __init__(self, source: str, policy: Policy, device: str | None) -> None:
        from ...core.devices import choose_device

        device = choose_device(device)[0]
        self._hate: HateModel | None
        self._toxicity, self._hate = (
            default_models(device) if source == DEFAULT else (Toxicity(source, device), None)
        )
        self._policy, self._ready = policy, dict[str, ToxicityScore]()

    def prepare(self, matches: Sequence[Match]) -> None:
        """ToxicityScore the toxicity of the next texts in one batch, which in torch is much faster."""
        self._ready = self._toxicity(
            clause.text for match in matches for clause, _ in self._screened(match)[1]
        )

    def __call__(self, match: Match) -> Iterator[Finding]:
        whole, doubtful = self._screened(match)
        flagged = set[int]()
        for sentence, scores in whole:
            if flagged.isdisjoint(sentence.run) and (found := list(self._hateful(match, sentence, scores))):
                flagged.update(sentence.run)
                yield from found
        doubtful = [(clause, scores) for clause, scores in doubtful if not flagged.issuperset(clause.run)]
        ready = self._ready  # which another thread may replace
        scored = self._toxicity(clause.text for clause, _ in doubtful if clause.text not in ready)
        for clause, context in doubtful:
            score = scored.get(clause.text) or ready[clause.text]
            if category := self._toxic(match, clause, score, context):
                yield _finding(match, clause, category, score.toxicity)

    def _screened(self, match: Match) -> tuple[list[Scored], list[tuple[Passage, Scores | None]]]:
        """Return the sentences with the hate model's scores, and the clauses that may be toxic.

        A clause comes with the scores of its sentence, since a quotation may be there to be condemned.
        """
        parts = clauses(match)
        if not self._hate:
            return [], [(clause, None) for clause in parts]
        scored = [(sentence, self._hate(sentence.text)) for sentence in sentences(match)]
        around = {at: (sentence, scores) for sentence, scores in reversed(scored) for at in sentence.run}
        # HARMLESS was chosen for the default thresholds, so nothing is skipped if the policy sets its own.
        unscreened = any(rule(self._policy, name).threshold is not None for name in ("insult", "profanity"))
        doubtful: list[tuple[Passage, Scores | None]] = []
        for clause in parts:
            if len(clause.run) == 1:
                if clause.run[0] not in match.ordinary or THRESHOLDS[self._policy.level]["everyday word"] < 1:
                    doubtful.append((clause, None))
                continue
            middle = clause.run[len(clause.run) // 2]
            sentence, scores = around.get(middle) or (clause, self._hate(clause.text))
            # A quotation that is a small part of its sentence could be lost in it.
            own = self._hate(clause.text) if 2 * len(clause.run) < len(sentence.run) else scores
            if unscreened or max(own) >= HARMLESS:
                doubtful.append((clause, scores))
        return scored, doubtful

    def _hateful(self, match: Match, sentence: Passage, scores: Scores) -> Iterator[Finding]:
        default = BLUNT_HATE if scores.toxicity > TOXIC and not NEGATION.search(sentence.text) else HATE
        if match.identities.isdisjoint(sentence.run):
            default = UNNAMED_HATE
        if scores.hate > self._threshold("hate", default):
            yield _finding(match, sentence, "hate", scores.hate)
        if scores.threat > self._threshold("threat", THREAT):
            yield _finding(match, sentence, "threat", scores.threat)

    def _toxic(
        self, match: Match, clause: Passage, score: ToxicityScore, context: Scores | None
    ) -> str | None:
        """Return the category of a clause that the toxicity classifier flags, or None if it passes."""
        run, labels = clause.run, score.labels
        kind = "passage" if len(run) > 1 else "everyday word" if run[0] in match.ordinary else "rare word"
        category = next(
            (name for at, name in LABELS.items() if labels.get(at, 0) > LABEL_THRESHOLD), "insult"
        )
        category = "slur" if category == "hate" and kind != "passage" else category
        default = THRESHOLDS[self._policy.level][kind]
        threshold = default if kind == "everyday word" else self._threshold(category, default)
        severe = (
            threshold == default
            and kind == "passage"
            and any(labels.get(at, 0) > SEVERE[at] for at in SEVERE)
        )
        if score.toxicity <= threshold and not severe:
            return None
        named = not match.identities.isdisjoint(run)
        if context and category == "hate":
            return None  # the hate model has the last word on hate
        addressed = score.toxicity > threshold and "you" in clause.text.split()
        if context and (named or (category == "threat" and not addressed)):
            return category if (context.hate if named else context.threat) > CONFIRMED else None
        if named:
            neutral = " ".join("people" if at in match.identities else match.words[at].text for at in run)
            return category if self._toxicity([neutral])[neutral].toxicity > HOSTILE else None
        return category

    def _threshold(self, category: str, default: float) -> float:
        chosen = rule(self._policy, category).threshold
        return default if chosen is None else chosen


def _finding(match: Match, passage: Passage, category: str, score: float) -> Finding:
    return Finding(
        passage.text, "classifier", match.span(passage.run), score=round(score, 3), category=category
    )
