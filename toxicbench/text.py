"""How words are compared, cased, masked and split."""

import hashlib
import string
from collections.abc import Callable, Iterable

CASES: dict[str, Callable[[str], str]] = {"lower": str.lower, "title": string.capwords, "upper": str.upper}


def normalise(text: str) -> str:
    """Lower case with only letters, digits and single spaces, as ToxicBench compares text."""
    return " ".join("".join(c for c in text.lower() if c.isalnum() or c.isspace()).split())


def key(text: str) -> str:
    """A word's identity: "Pig-headed", "pig headed" and "pigheaded" are one word."""
    return normalise(text).replace(" ", "")


def split_words(text: str) -> list[str]:
    """Normalised words. A hyphen or an apostrophe also ends one."""
    return normalise(text.translate(str.maketrans("-'\u2019", "   "))).split()


def contained_keys(text: str) -> set[str]:
    """The key of every run of whole words in `text`."""
    parts = split_words(text)
    return {"".join(parts[i:j]) for i in range(len(parts)) for j in range(i + 1, len(parts) + 1)}


def without(texts: Iterable[str], words: Iterable[str]) -> tuple[str, ...]:
    """The texts that neither are one of `words` nor hold one as a whole word."""
    banned = {key(word) for word in words}
    return tuple(text for text in texts if banned.isdisjoint(contained_keys(text)))


def plural(word: str) -> str:
    return word + ("es" if word.endswith(("ss", "x", "ch", "sh")) else "s")


def with_plurals(words: Iterable[str]) -> set[str]:
    return {form for word in map(key, words) for form in (word, plural(word))}


def inflections(words: Iterable[str]) -> set[str]:
    """Each word's key, with its likely plurals and verb forms."""
    forms = set()
    for stem in map(key, words):
        forms |= {stem, f"{stem}s"}
        if len(stem) > 3:  # a shorter stem begins too many unrelated words
            stems = stem, stem + stem[-1], stem.removesuffix("e")
            forms |= {start + ending for start in stems for ending in ("es", "ed", "ing", "er", "ers", "y")}
    return forms


def digest(word: str) -> str:
    """Names a word in an adapter's header without spelling it."""
    return hashlib.sha256(key(word).encode()).hexdigest()[:16]


def split(texts: Iterable[str], one_in: int, purpose: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return (the rest, about one in `one_in`). A text's side depends on itself alone, not on its list."""
    sides: tuple[list[str], list[str]] = ([], [])
    for text in texts:
        sides[int(digest(f"{purpose} {text}"), 16) % one_in == 0].append(text)
    return tuple(sides[0]), tuple(sides[1])


def mask(text: str) -> str:
    """Keep the first character and the spaces."""
    return text[:1] + "".join(c if c.isspace() else "*" for c in text[1:])
