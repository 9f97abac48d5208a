"""Find words exactly as they are spelt, in any letter case, with none of the matcher's repairs."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from ..verdict import Finding

WORD = re.compile(r"(?:[^\W_][\u0300-\u036f]*)+")


def _plain(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


class ExactWords:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {tuple(map(_plain, WORD.findall(entry))): entry for entry in entries}
        self._sizes = sorted(set(map(len, self._entries)), reverse=True)

    def __call__(self, text: str) -> Iterator[Finding]:
        found = list(WORD.finditer(text)) if self._entries else []
        words = [_plain(word[0]) for word in found]
        for start in range(len(words)):
            for run in (tuple(words[start : start + size]) for size in self._sizes):
                if run in self._entries:
                    span = found[start].start(), found[start + len(run) - 1].end()
                    yield Finding(self._entries[run], "blocked", span, category="custom")
                    break
