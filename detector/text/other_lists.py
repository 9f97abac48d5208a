"""Find the listed words of other languages than English, in text that is in their language.

They are found through disguises, such as digits for letters, but not through typos: with every language's
words to choose from, a typo of almost any word would be a listed one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from .. import languages as lists
from .foreign import is_common_anywhere, is_in_language
from .spelling import variants
from .tokens import Token, fold, neighbours, runs_on

# Arabic and Hebrew join the article, "and", "oh" and some prepositions to the next word.
PREFIX = re.compile("^(?:[\u0648\u0628]?\u0627\u0644|\u064a\u0627|\u0644\u0644|\u0648|\u05d5?\u05d4)(?=...)")
Key = tuple[str, ...]


class Listed(NamedTuple):
    """An entry of one language's lists."""

    word: str
    code: str

    @property
    def is_mild(self) -> bool:
        return self.word in lists.language(self.code).mild

    @property
    def category(self) -> str:
        return lists.language(self.code).category(self.word)


class Hit(NamedTuple):
    entry: Listed
    start: int
    end: int


def entries(code: str) -> Iterator[Listed]:
    language = lists.language(code)
    words = *language.offensive, *language.terms, *language.mild, *language.own("romanised")
    return (Listed(word, code) for word in dict.fromkeys(words))


def spaced_hits(text: str, tokens: Sequence[Token]) -> Iterator[Hit]:
    """Yield the entries in the text, of every level, with the longest at each word first."""
    index, starts, innocent = _index()
    spared = 0  # the tokens before this one are part of a harmless name or saying
    for first, token in enumerate(tokens):
        if token.unspaced:
            continue
        keys: list[Key] = [(form,) for form in _forms(token)]
        found = list[tuple[int, Key]]()
        for last in range(first, len(tokens)):
            found += [(last, key) for key in keys]
            if not (keys := [key for key in keys if key in starts]) or not runs_on(text, tokens, last):
                break
            keys = [(*key, form) for key in keys for form in _forms(tokens[last + 1])]
        for last, key in reversed(found):
            spared = max(spared, (last + 1) * (key in innocent))
            for entry in index.get(key, ()) if last >= spared else ():
                if _is_meant(entry, text, tokens, range(first, last + 1)):
                    yield Hit(entry, token.start, tokens[last].end)


def _is_meant(entry: Listed, text: str, tokens: Sequence[Token], run: range) -> bool:
    words = [tokens[at].written for at in run]
    if "".join(words).isdigit():
        return False
    # With other accents or another ending, it may be a harmless word. Capitals often lose their accents.
    written, capitals = _plain(" ".join(words)), text[tokens[run[0]].start : tokens[run[-1]].end].isupper()
    same = written == _plain(entry.word) or (capitals and entry.code == "el")
    if not same and all(map(is_common_anywhere, words)) and _plain(entry.word) != PREFIX.sub("", written):
        return False
    before, after = neighbours(text, tokens, run)
    if not all(word.isalpha() for word in words) and written.isascii():  # judge it without its disguise
        words = _words(entry.word)
    return is_in_language(words, [*before, *after], entry.code)


def _forms(token: Token) -> list[str]:
    """Return the keys that a token may have, once its disguises, prefixes and plural ending are removed."""
    letters = token.letters
    forms = [letters]
    if not token.written.isascii():
        forms += fold(token.written), PREFIX.sub("", letters)
    if not letters.isalpha() or re.search(r"(.)\1\1", letters):
        forms += (form for form, _ in variants(letters))
    if len(letters) > 5 and letters.endswith("s"):
        forms.append(letters[:-1])
    return list(dict.fromkeys(forms))


@cache
def _index() -> tuple[dict[Key, list[Listed]], set[Key], set[Key]]:
    """Return the entries by their folded words, the beginnings of phrases, and the innocent phrases."""
    index, innocent = defaultdict(list), set[Key]()
    for code in (code for code in lists.languages() if code != "en"):
        for entry in entries(code):
            if code not in lists.UNSPACED or entry.word.isascii():
                for key in _keys(entry.word):
                    index[key].append(entry)
        innocent.update(key for phrase in lists.language(code).own("innocent") for key in _keys(phrase))
    starts = {key[:size] for key in (*index, *innocent) for size in range(1, len(key))}
    return dict(index), starts, innocent


def _keys(entry: str) -> set[Key]:
    """A capital may resemble another Latin letter than its small form does, so each case has its own key."""
    cases = (entry,) if entry.isascii() else (entry, entry.upper())
    return {tuple(map(fold, _words(case))) for case in cases} - {()}


def _words(entry: str) -> list[str]:
    return entry.replace("-", " ").split()


def _plain(word: str) -> str:
    """Return a word without what writers often leave out, though with its accents."""
    return fold(word) if re.search("[\u0600-\u0dff]", word) else " ".join(_words(word.casefold()))
