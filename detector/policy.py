"""A policy says which words count as offensive. The same one serves checking, scanning and training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import GlyphsafeError
from ..core.text import key, with_plurals
from ..core.text_files import read_toml
from ..core.word_lists import FILE_NAME, split_entries
from . import languages as lists
from .categories import Rule, read_rules

FORMAT_VERSION = 1
LEVELS = ("standard", "strict")
KEYS = ("format_version", "level", "languages", "block", "allow", "exact", "categories")
DIGITS = str.maketrans("15", "is")  # as the upstream list uses them for letters


@dataclass(frozen=True)
class Policy:
    """A policy forbids the words of its level and languages, and those in `block`. `allow` overrides both.

    The words in `exact` are forbidden only as they are spelt. `categories` gives a category its action, as in
    `{"profanity": "review", "hate": {"threshold": 0.8}}`. One that it does not name is blocked.
    """

    level: str = "standard"
    languages: Sequence[str] = ("en",)
    block: Sequence[str] = field(default=(), repr=False)
    allow: Sequence[str] = field(default=(), repr=False)
    exact: Sequence[str] = field(default=(), repr=False)
    categories: Mapping[str, Any] | tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        level = str(self.level).strip().lower()
        if level not in LEVELS:
            raise GlyphsafeError(f"There is no level {self.level!r}: use {' or '.join(LEVELS)}.")
        languages = tuple(code.replace("-", "_") for code in _entries(self.languages, "languages"))
        if not languages or not set(languages) <= set(lists.languages()):
            raise GlyphsafeError(
                f"There is no word list for the languages {list(languages)}: "
                f"choose from {', '.join(lists.languages())}."
            )
        words = {name: _entries(getattr(self, name), name) for name in ("block", "allow", "exact")}
        tidied = {"level": level, "languages": languages, "categories": read_rules(self.categories)}
        for name, value in (words | tidied).items():
            object.__setattr__(self, name, value)

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        """Read a TOML file, whose keys are this class's arguments."""
        given = read_toml(Path(path), FORMAT_VERSION)
        if unknown := sorted(given.keys() - set(KEYS)):
            raise GlyphsafeError(f"{path} has the unknown key {unknown[0]!r}: use {', '.join(KEYS)}.")
        try:
            return cls(**given)
        except GlyphsafeError as error:
            raise GlyphsafeError(f"{path}: {error}") from None


def rule(policy: Policy, category: str) -> Rule:
    return next(
        (each for each in policy.categories if isinstance(each, Rule) and each.category == category),
        Rule(category),
    )


def own_words(policy: Policy) -> tuple[str, ...]:
    """Return the words that the user blocks, exactly or not."""
    return tuple(dict.fromkeys((*policy.block, *policy.exact)))


def summary(policy: Policy) -> str:
    """Say how many words the user's lists hold, so that a list which was misread shows at once."""
    counts = {"to block": policy.block, "to block exactly": policy.exact, "to allow": policy.allow}
    parts = [
        f"{len(entries):,} {'word' if len(entries) == 1 else 'words'} {use}"
        + (f" ({phrases:,} of them a phrase)" if (phrases := sum(" " in entry for entry in entries)) else "")
        for use, entries in counts.items()
        if entries
    ]
    return f"Loaded {', '.join(parts) or 'no words of your own'}."


def category(policy: Policy, word: str, reason: str) -> str:
    """Return the category of a word that `listed` gives, from the first language that has sorted it."""
    if reason == "blocked":
        return "custom"
    found = (lists.language(code).category(word) for code in sources(policy, word))
    return next((name for name in found if name != "other"), "other")


def sources(policy: Policy, word: str) -> list[str]:
    """Return those of the policy's languages that list a word."""
    return [code for code in policy.languages if word in lists.language(code).words]


def listed(policy: Policy) -> dict[str, str]:
    """Return each word and phrase on a policy's lists, with the reason that a finding gives for it."""
    languages = list(map(lists.language, policy.languages))
    reasons = {word: "listed" for language in languages for word in language.offensive}
    if policy.level == "strict":
        reasons |= {word: "mild" for language in languages for word in language.mild}
    reasons |= dict.fromkeys(own_words(policy), "blocked")
    allowed = with_plurals(policy.allow)
    return {
        word: reason
        for word, reason in reasons.items()
        if key(word.translate(DIGITS)) not in allowed and key(word) not in allowed
    }


def _entries(values: object, name: str) -> tuple[str, ...]:
    values = [values] if isinstance(values, str) else values
    if not isinstance(values, list | tuple | set | frozenset) or not all(isinstance(v, str) for v in values):
        raise GlyphsafeError(f"{name} must be a list of strings.")
    # A string may be a whole list. One of several lines may also have lines that only divide it.
    entries = dict.fromkeys(
        entry.lower() for value in values for entry in split_entries(value) if key(entry) or "\n" not in value
    )
    if named := next(filter(FILE_NAME.search, entries), None):
        raise GlyphsafeError(f"{name} takes words, but {named!r} is a file's name: paste its words in.")
    if not all(map(key, entries)):
        raise GlyphsafeError(f"An entry of {name} has no letter or digit, so it could never match.")
    return tuple(entries)
