"""Find a policy's words in a text."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ..policy import Policy, listed
from ..verdict import Finding
from .lexicon import Lexicon, Phrase, is_unspaced, phrases
from .repair import Repairer, Word


@dataclass(frozen=True)
class Match:
    words: list[Word]  # the text, repaired
    findings: list[Finding]
    settled: set[int]  # the words that the policy has ruled on, either way
    identities: set[int]
    ordinary: set[int]


class Matcher:
    def __init__(self, policy: Policy) -> None:
        self._lexicon = lexicon = Lexicon(policy)
        self._repair = Repairer(lexicon)
        known = (*lexicon.forbidden, *lexicon.allowed, *lexicon.innocent, *lexicon.tolerated)
        self._starts = {words[:size] for words in known for size in range(1, len(words))}
        # Allowing a listed word also allows the listed phrases that hold it.
        self._pardoned = lexicon.allowed & phrases(listed(replace(policy, level="strict", allow=())))
        inner = {*lexicon.unspaced, *filter(is_unspaced, policy.allow)}
        self._inner = re.compile("|".join(map(re.escape, sorted(inner, key=len, reverse=True))) or "(?!)")

    def __call__(self, text: str) -> Match:
        lexicon, words = self._lexicon, self._repair(text)
        allowed, innocent = self._covered(words, lexicon.allowed), self._covered(words, lexicon.innocent)
        pardoned = self._covered(words, self._pardoned)
        findings, found = [], set[int]()
        for run, entry in self._runs(words, lexicon.forbidden):
            reason = lexicon.forbidden[entry]
            excused = allowed.issuperset(run) or (
                reason != "blocked" and (innocent.issuperset(run) or pardoned.intersection(run))
            )
            excused = excused or (entry in lexicon.alone and len(words) > len(entry))
            if not excused and not found.issuperset(run):
                found.update(run)
                findings.append(Finding(" ".join(entry), reason, (words[run[0]].start, words[run[-1]].end)))
        findings += self._unspaced(text)
        names = {place for place, word in enumerate(words) if word.text.istitle()}
        settled = found | allowed | innocent | names | self._covered(words, lexicon.tolerated)
        identities = self._covered(words, lexicon.identities) - settled
        ordinary = {place for place, word in enumerate(words) if lexicon.is_ordinary(word.text)}
        return Match(words, findings, settled, identities, ordinary)

    def _unspaced(self, text: str) -> Iterator[Finding]:
        """Find entries anywhere in a script without spaces, unless they are inside a longer, allowed one."""
        for match in self._inner.finditer(text):
            if reason := self._lexicon.unspaced.get(match[0]):
                yield Finding(match[0], reason, match.span())

    def _runs(self, words: Sequence[Word], entries: Container[Phrase]) -> Iterator[tuple[range, Phrase]]:
        """Yield each entry that occurs, with its word numbers. At any one word, the longest comes first."""
        for start in range(len(words)):
            runs: list[Phrase] = [(words[start].text,)]
            while runs[-1] in self._starts and start + len(runs) < len(words):
                runs.append((*runs[-1], words[start + len(runs)].text))
            yield from ((range(start, start + len(run)), run) for run in reversed(runs) if run in entries)

    def _covered(self, words: Sequence[Word], entries: Container[Phrase]) -> set[int]:
        return {place for run, _ in self._runs(words, entries) for place in run}


@lru_cache(4)
def matcher(policy: Policy) -> Matcher:
    """Return a cached matcher for the policy, as building one takes a second."""
    return Matcher(policy)
