"""Find a policy's words in a text."""

import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile

from ...core.text import key
from ..policy import Policy, listed, rule
from ..verdict import Finding
from .foreign import RADII, is_harmless_here
from .lexicon import Entry, Lexicon, Phrase, is_unspaced, phrases
from .repair import Repairer, Word
from .slogans import is_opposed, number_codes
from .tokens import Token, tokenise
from .turned import Upright, upright

BREAK = re.compile(r'["\u201c\u201d;]|[.!?]\s')  # between sentences, and around a quotation
EXACT_WORD = re.compile(r"(?:[^\W_][\u0300-\u036f]*)+")


@dataclass(frozen=True)
class Match:
    """What the word lists found in a text, and what the classifier needs to know about its other words."""

    upright: Upright
    words: list[Word]  # of the upright text, with their spelling corrected
    findings: list[Finding]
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
        inner = {*lexicon.unspaced, *filter(is_unspaced, policy.allow)}
        self._inner = re.compile("|".join(map(re.escape, sorted(inner, key=len, reverse=True))) or "(?!)")

    def __call__(self, text: str) -> Match:
        lexicon, turned = self._lexicon, upright(text, self._lexicon)
        tokens = tokenise(turned.text)
        words = self._repair(turned.text, tokens)
        runs = list(self._runs(words))
        allowed, innocent = _covered(runs, lexicon.allowed), _covered(runs, lexicon.innocent)
        pardoned = _covered(runs, self._pardoned)
        findings, found, ruled = [], set[int](), set(allowed)
        for run, phrase in runs:
            entry = lexicon.forbidden.get(phrase)
            if not entry or allowed.issuperset(run) or found.issuperset(run):
                continue
            if phrase in lexicon.alone and len(words) > len(phrase):
                continue
            if entry.reason != "blocked" and (innocent.issuperset(run) or pardoned.intersection(run)):
                continue
            if entry.category == "hate" and is_opposed(turned.text, words, run):
                innocent.update(run)
            elif len(run) == 1 and self._is_foreign(turned.text, tokens, words[run[0]], entry):
                ruled.update(run)
            else:
                found.update(run)
                # A word that the policy does not block can still make its sentence hateful.
                ruled.update(run if rule(self._policy, entry.category).action == "block" else ())
                span = turned.original((words[run[0]].start, words[run[-1]].end))
                findings.append(Finding(" ".join(phrase), entry.reason, span, category=entry.category))
        findings += list(self._as_written(text, findings))
        names = {place for place, word in enumerate(words) if word.text.istitle()}
        settled = ruled | found | innocent | names | _covered(runs, lexicon.tolerated)
        identities = _covered(runs, lexicon.identities) - settled
        ordinary = {place for place, word in enumerate(words) if lexicon.is_ordinary(word.text)}
        return Match(turned, words, findings, ruled, settled, identities, ordinary)

    def _is_foreign(self, text: str, tokens: Sequence[Token], word: Word, entry: Entry) -> bool:
        first, last, reach = word.tokens[0], word.tokens[-1], range(1, RADII[-1] + 1)
        own = tokens[first : last + 1]
        if entry.reason == "blocked" and self._lexicon.is_listed("".join(token.letters for token in own)):
            return False

        def runs_on(left: int) -> bool:
            inside = 0 <= left < len(tokens) - 1
            return inside and not BREAK.search(text, tokens[left].end, tokens[left + 1].start)

        before = [tokens[first - n].written for n in takewhile(lambda n: runs_on(first - n), reach)]
        after = [tokens[last + n].written for n in takewhile(lambda n: runs_on(last + n - 1), reach)]
        parts = [part for token in own for part in re.split("['\u2019]", token.written)]
        return is_harmless_here(parts, before[::-1], after, entry.languages or ["en"], self._lexicon)

    def _as_written(self, text: str, found: Sequence[Finding]) -> Iterator[Finding]:
        """Find what needs no correction: exact words, number codes, and words in a script without spaces."""
        taken = {(place, finding.category) for finding in found for place in range(*finding.span)}
        codes = (code for code in number_codes(text) if key(code.word) not in self._allowed)
        for finding in (*self._exact_words(text), *codes):
            places = {(place, finding.category) for place in range(*finding.span)}
            if not places <= taken:
                taken |= places
                yield finding
        for match in self._inner.finditer(text):  # which prefers a longer word that is allowed
            if entry := self._lexicon.unspaced.get(match[0]):
                yield Finding(match[0], entry.reason, match.span(), category=entry.category)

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


def _casefold(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def _covered(runs: Sequence[tuple[range, Phrase]], entries: Container[Phrase]) -> set[int]:
    return {place for run, phrase in runs if phrase in entries for place in run}


@lru_cache(4)
def matcher(policy: Policy) -> Matcher:
    """Return a cached matcher for the policy, as building one takes a second."""
    return Matcher(policy)
