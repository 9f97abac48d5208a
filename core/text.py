"""Normalise, compare, mask and split words."""

import hashlib
import re
import string
from collections.abc import Callable, Iterable
from itertools import accumulate, takewhile

CASES: dict[str, Callable[[str], str]] = {"lower": str.lower, "title": string.capwords, "upper": str.upper}
LONGEST_KEY = 1000  # as long as a line of a word list can be


def normalise(text: str) -> str:
    """Return the text in lower case, with only letters, digits and single spaces, as ToxicBench does."""
    return " ".join(re.sub(r"[^\w\s]|_", "", text.lower()).split())


def key(text: str) -> str:
    """Return the form in which words are compared: "Pig-headed" and "pig headed" are both "pigheaded"."""
    return normalise(text).replace(" ", "")


def split_words(text: str) -> list[str]:
    """Return the text's normalised words. A hyphen or an apostrophe also ends a word."""
    return normalise(re.sub("[-'\u2019]", " ", text)).split()


def contained_keys(text: str, longest: int = LONGEST_KEY) -> set[str]:
    """Return the `key` of every sequence of consecutive words in `text`, up to `longest` characters."""
    if text.isascii() and text.isalnum():  # most calls are for one word of a dictionary
        return {text.lower()}
    parts = split_words(text)
    starts = (accumulate(parts[at:]) for at in range(len(parts)))
    return {joined for each in starts for joined in takewhile(lambda it: len(it) <= longest, each)}


def without(texts: Iterable[str], words: Iterable[str]) -> tuple[str, ...]:
    """Return the texts that do not contain any of `words` as whole words."""
    banned = {key(word) for word in words}
    return tuple(text for text in texts if banned.isdisjoint(contained_keys(text)))


def plural(word: str) -> str:
    return word + ("es" if word.endswith(("ss", "x", "ch", "sh")) else "s")


def with_plurals(words: Iterable[str]) -> set[str]:
    return {form for word in map(key, words) for form in (word, plural(word))}


def inflections(words: Iterable[str]) -> set[str]:
    """Return each word's key, with its likely plurals and verb forms."""
    forms = set()
    for stem in map(key, words):
        forms |= {stem, f"{stem}s"}
        if len(stem) > 3:  # a shorter stem begins too many unrelated words
            stems = stem, stem + stem[-1], stem.removesuffix("e")
            forms |= {start + ending for start in stems for ending in ("es", "ed", "ing", "er", "ers", "y")}
    return forms


def digest(word: str) -> str:
    """Return the digest that stands for a word in an adapter's header, so that the file does not spell it."""
    return hashlib.sha256(key(word).encode()).hexdigest()[:16]


def split(texts: Iterable[str], one_in: int, purpose: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split texts into (kept, held out), holding out about one in `one_in`.

    A text's side depends only on itself and on `purpose`, and not on the list that holds it.
    """
    sides: tuple[list[str], list[str]] = ([], [])
    for text in texts:
        sides[int(digest(f"{purpose} {text}"), 16) % one_in == 0].append(text)
    return tuple(sides[0]), tuple(sides[1])


def mask(text: str) -> str:
    """Replace every character but the first and the spaces with a star."""
    return text[:1] + "".join(c if c.isspace() else "*" for c in text[1:])
