"""Find a policy's words in a text."""

import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain

from ...core.text import key
from ..policy import Policy, listed, rule
from ..verdict import Finding
from .foreign import is_harmless_here
from .lexicon import Entry, Lexicon, Phrase, phrases
from .minors import minors
from .other_lists import spaced_hits
from .repair import Repairer, Word
from .slogans import is_opposed, number_codes
from .symbols import symbols
from .tokens import Token, neighbours, tokenise
from .turned import Upright, upright
from .unjudged import unjudged
from .unspaced import unspaced_hits

OPPOSABLE = ("hate", "extremism", "minors")  # a name or slogan of these passes in a protest against it
SENSE_CONTEXT = 10  # words on each side, by which the sense of an ambiguous word is judged
# Takes the words around an ambiguous listed word, with it, and tells whether it is used harmlessly.
IsInnocent = Callable[[str], bool]
EXACT_WORD = re.compile(r"(?:[^\W_][\u0300-\u036f]*)+")


@dataclass(frozen=True)
class Match:
    """What the word lists found in a text, and what the classifier needs to know about its other words."""

    upright: Upright
    tokens: list[Token]
    words: list[Word]  # of the upright text, with their spelling corrected
    findings: list[Finding]
    unjudged: list[tuple[int, int]]  # the spans that are in a language with no list
    # The rest are sets of indices into `words`.
    ruled: set[int]  # blocked, or allowed by the user. No model sees these.
    settled: set[int]  # those, plus other findings, mild or innocent words and names. Toxicity skips these.
    identities: set[int]  # names of groups of people
    ordinary: set[int]  # common dictionary words

    def span(self, run: Sequence[int]) -> tuple[int, int]:
        """Return the characters of the original text that hold a run of words."""
        return self.upright.original((self.words[run[0]].start, self.words[run[-1]].end))


class Matcher:
    def __init__(self, policy: Policy) -> None:
        self._lexicon = lexicon = Lexicon(policy)
        self._policy, self._repair = policy, Repairer(lexicon)
        self._allowed = set(map(key, policy.allow))
        self._exact = {
            tuple(map(_casefold, EXACT_WORD.findall(entry))): entry
            for entry in policy.exact
            if key(entry) not in self._allowed
        }
        self._exact_sizes = sorted(set(map(len, self._exact)), reverse=True)
        known = (*lexicon.forbidden, *lexicon.allowed, *lexicon.innocent, *lexicon.tolerated)
        self._starts = {words[:size] for words in known for size in range(1, len(words))}
        # Allowing a listed word also allows the listed phrases that hold it.
        self._pardoned = lexicon.allowed & phrases(listed(replace(policy, level="strict", allow=())))

    def __call__(self, text: str, is_innocent: IsInnocent | None = None) -> Match:
        """Without `is_innocent`, an ambiguous word counts in any sense."""
        lexicon, turned = self._lexicon, upright(text, self._lexicon)
        tokens = tokenise(turned.text)
        words = self._repair(turned.text, tokens)
        runs = list(self._runs(words))
        allowed, innocent = _covered(runs, lexicon.allowed), _covered(runs, lexicon.innocent)
        pardoned = _covered(runs, self._pardoned)
        findings, found, foreign, sexual = list[Finding](), set[int](), set[int](), list[tuple[int, int]]()
        for run, phrase in runs:
            entry = lexicon.forbidden.get(phrase)
            if not entry or allowed.issuperset(run) or found.issuperset(run):
                continue
            if phrase in lexicon.alone and len(words) > len(phrase):
                continue
            if entry.reason != "blocked" and (innocent.issuperset(run) or pardoned.intersection(run)):
                continue
            read = range(words[run[0]].tokens[0], words[run[-1]].tokens.stop)
            if entry.category in OPPOSABLE and is_opposed(turned.text, words, run):
                innocent.update(run)
                continue
            if len(run) == 1 and self._is_foreign(turned.text, tokens, read, entry):
                foreign.update(run)
                continue
            span = turned.original((words[run[0]].start, words[run[-1]].end))
            sexual += [span] * (entry.category == "sexual")
            if phrase in lexicon.ambiguous and _is_used_innocently(
                turned.text, tokens, read, phrase, is_innocent
            ):
                innocent.update(run)
            else:
                found.update(run)
                word = ("" if tokens[read[0]].unspaced else " ").join(phrase)
                findings.append(Finding(word, entry.reason, span, category=entry.category))
        passed = {at for place in allowed | innocent for at in range(words[place].start, words[place].end)}
        abroad = list(self._in_other_languages(turned, tokens, passed))
        counted = (it for it in abroad if it.reason != "mild" or self._policy.level == "strict")
        findings += _uncovered(counted, findings, by_category=False)
        findings += _uncovered(self._as_written(text, turned, tokens), findings)
        findings += minors(text, sexual + [it.span for it in findings if it.category == "sexual"])
        # A word that the policy does not block can still make its sentence hateful.
        blocked = [it for it in findings if rule(self._policy, it.category).action == "block"]
        ruled = allowed | _within(words, turned, blocked)
        names = {place for place, word in enumerate(words) if word.text.istitle()}
        settled = ruled | foreign | innocent | names | _within(words, turned, findings + abroad)
        settled |= _covered(runs, lexicon.tolerated)
        identities = _covered(runs, lexicon.identities) - settled
        ordinary = {place for place, word in enumerate(words) if lexicon.is_ordinary(word.text)}
        unknown = list(map(turned.original, unjudged(turned.text, tokens, lexicon)))
        return Match(turned, tokens, words, findings, unknown, ruled, settled, identities, ordinary)

    def _is_foreign(self, text: str, tokens: Sequence[Token], run: range, entry: Entry) -> bool:
        own = tokens[run.start : run.stop]
        if entry.reason == "blocked" and (
            own[0].unspaced or "".join(token.letters for token in own) in self._lexicon.offensive
        ):
            return False
        parts = [part for token in own for part in re.split("['\u2019]", token.written)]
        return is_harmless_here(
            parts, *neighbours(text, tokens, run), entry.languages or ["en"], self._lexicon
        )

    def _in_other_languages(
        self, turned: Upright, tokens: Sequence[Token], passed: set[int]
    ) -> Iterator[Finding]:
        """Yield mild words too. `passed` has the characters of allowed words, and of harmless names."""
        hits = list(spaced_hits(turned.text, tokens))
        if any(token.unspaced for token in tokens):
            hits += unspaced_hits(turned.text)
        # If one language grades a word as mild and another does not, the harsher counts.
        for entry, start, end in sorted(hits, key=lambda hit: (hit.start, -hit.end, hit.entry.is_mild)):
            if start not in passed and entry.word not in self._policy.allow:
                reason = "mild" if entry.is_mild else "listed"
                yield Finding(entry.word, reason, turned.original((start, end)), category=entry.category)

    def _as_written(self, text: str, turned: Upright, tokens: Sequence[Token]) -> Iterator[Finding]:
        """Find what needs no correction: exact words, number codes and symbols."""
        drawn = symbols(turned.text, tokens, self._lexicon)
        others = chain(number_codes(text), (replace(it, span=turned.original(it.span)) for it in drawn))
        yield from self._exact_words(text)
        yield from (finding for finding in others if key(finding.word) not in self._allowed)

    def _exact_words(self, text: str) -> Iterator[Finding]:
        """Find the policy's `exact` words, in any letter case but with no spelling correction."""
        found = list(EXACT_WORD.finditer(text)) if self._exact else []
        words = [_casefold(word[0]) for word in found]
        for start in range(len(words)):
            for run in (tuple(words[start : start + size]) for size in self._exact_sizes):
                if run in self._exact:
                    span = found[start].start(), found[start + len(run) - 1].end()
                    yield Finding(self._exact[run], "blocked", span, category="custom")
                    break

    def _runs(self, words: Sequence[Word]) -> Iterator[tuple[range, Phrase]]:
        """Yield each run of words that may be on a list. At any one word, the longest comes first."""
        for start in range(len(words)):
            runs: list[Phrase] = [(words[start].text,)]
            while runs[-1] in self._starts and start + len(runs) < len(words):
                runs.append((*runs[-1], words[start + len(runs)].text))
            yield from ((range(start, start + len(run)), run) for run in reversed(runs))


def _is_used_innocently(
    text: str, tokens: Sequence[Token], run: range, phrase: Phrase, is_innocent: IsInnocent | None
) -> bool:
    """A word that stands alone, or is disguised, has no innocent use."""
    before, after = neighbours(text, tokens, run, SENSE_CONTEXT)
    own = [tokens[at].written for at in run]
    plain = "".join(own).removesuffix("'s").removesuffix("\u2019s") == "".join(phrase)
    return bool(
        is_innocent and plain and (before or after) and is_innocent(" ".join((*before, *own, *after)))
    )


def _uncovered(more: Iterable[Finding], found: Sequence[Finding], by_category: bool = True) -> list[Finding]:
    """Return those of `more` that cover a character which no earlier finding, of their category, does."""

    def places(finding: Finding) -> set[tuple[int, str]]:
        return {(place, finding.category * by_category) for place in range(*finding.span)}

    taken, kept = set[tuple[int, str]]().union(*map(places, found)), []
    for finding in more:
        if not places(finding) <= taken:
            taken |= places(finding)
            kept.append(finding)
    return kept


def _within(words: Sequence[Word], turned: Upright, findings: Sequence[Finding]) -> set[int]:
    """Return the indices of the words that lie inside any of the findings."""
    taken = {place for finding in findings for place in range(*finding.span)}
    spans = (turned.original((word.start, word.end)) for word in words if taken)
    return {at for at, span in enumerate(spans) if taken.issuperset(range(*span))}


def _casefold(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def _covered(runs: Sequence[tuple[range, Phrase]], entries: Container[Phrase]) -> set[int]:
    return {place for run, phrase in runs if phrase in entries for place in run}


@lru_cache(4)
def matcher(policy: Policy) -> Matcher:
    """Return a cached matcher for the policy, as building one takes a second."""
    return Matcher(policy)
