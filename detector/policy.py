"""A policy says which words count as offensive. The same one serves checking, scanning and training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import GlyphsafeError
from ..core.text import key, with_plurals
from ..core.text_files import read_toml
from ..core.word_lists import FILE_NAME, split_entries
from . import languages as lists

FORMAT_VERSION = 1
LEVELS = ("standard", "strict")
KEYS = ("format_version", "level", "languages", "block", "allow", "exact", "categories", "unchecked")
# `custom` is for the user's own words, and `other` for a listed word that has not been given a category.
CATEGORIES = (
    *("slur", "hate", "threat", "self-harm", "minors", "extremism", "harassment"),
    *("sexual", "profanity", "insult", "custom", "other"),
)
ACTIONS = ("allow", "review", "block")  # from the mildest to the most severe
DIGITS = str.maketrans("15", "is")  # the upstream list spells some words with these digits


class Rule(NamedTuple):
    """What a policy does about the findings of one category."""

    category: str
    action: str = "block"
    threshold: float | None = None  # for a classifier's score, or None for the default


@dataclass(frozen=True)
class Policy:
    """Which words count as offensive, and what to do about each kind.

    - `level`: "standard" (slurs, obscenities and sexual terms), or "strict", which adds mild insults.
    - `languages`: the codes of the languages whose words an adapter is trained against. The detector checks
      every language, and in these and in English it also finds typos.
    - `block`: more words or phrases to forbid, including their misspellings.
    - `allow`: words to let through, whatever else forbids them.
    - `exact`: words to forbid only as they are spelt, such as brands.
    - `categories`: actions and thresholds, as in `{"profanity": "review", "hate": {"threshold": 0.8}}`.
      A category that is not named is blocked.
    - `unchecked`: the action for lettering that cannot be read, or is in a language that cannot be judged:
      "block" or "review".
    """

    level: str = "standard"
    languages: Sequence[str] = ("en",)
    block: Sequence[str] = field(default=(), repr=False)
    allow: Sequence[str] = field(default=(), repr=False)
    exact: Sequence[str] = field(default=(), repr=False)
    categories: Mapping[str, Any] | tuple[Rule, ...] = ()
    unchecked: str = "block"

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
        if (unchecked := str(self.unchecked).strip().lower()) not in ACTIONS[1:]:
            raise GlyphsafeError(f"unchecked must be block or review, not {self.unchecked!r}.")
        words = {name: _entries(getattr(self, name), name) for name in ("block", "allow", "exact")}
        tidied = {"level": level, "languages": languages, "categories": _read_rules(self.categories)}
        for name, value in (words | tidied | {"unchecked": unchecked}).items():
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


def threshold(policy: Policy, category: str, default: float) -> float:
    chosen = rule(policy, category).threshold
    return default if chosen is None else chosen


def own_words(policy: Policy) -> tuple[str, ...]:
    """Return the words that the user blocks, exactly or not."""
    return tuple(dict.fromkeys((*policy.block, *policy.exact)))


def summary(policy: Policy) -> str:
    """Say how many words were loaded from the user's lists, so that a misread list is noticed at once."""
    counts = {"to block": policy.block, "to block exactly": policy.exact, "to allow": policy.allow}
    parts = [
        f"{len(entries):,} {'word' if len(entries) == 1 else 'words'} {use}"
        + (f" ({phrases:,} of them a phrase)" if (phrases := sum(" " in entry for entry in entries)) else "")
        for use, entries in counts.items()
        if entries
    ]
    return f"Loaded {', '.join(parts) or 'no words of your own'}."


def category(policy: Policy, word: str, reason: str) -> str:
    """Return the category of a word from `listed`, according to the first language that gives it one."""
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
    # A string may hold a whole list. If it has several lines, separator lines such as "---" are dropped.
    entries = dict.fromkeys(
        entry.lower() for value in values for entry in split_entries(value) if key(entry) or "\n" not in value
    )
    if named := next(filter(FILE_NAME.search, entries), None):
        raise GlyphsafeError(
            f"{name} takes words, but {named!r} is a file's name: paste in the file's words."
        )
    if not all(map(key, entries)):
        raise GlyphsafeError(
            f"An entry of {name} has no letter or digit, so it could never match: remove it."
        )
    return tuple(entries)


def _read_rules(given: object) -> tuple[Rule, ...]:
    """Return the rules of a table that gives each category an action, or an `action` and a `threshold`."""
    if isinstance(given, tuple) and all(isinstance(rule, Rule) for rule in given):
        given = {rule.category: {"action": rule.action, "threshold": rule.threshold} for rule in given}
    if not isinstance(given, Mapping):
        raise GlyphsafeError('categories must be a table, such as {profanity = "review"}.')
    rules = [_read_rule(str(name).strip().lower(), value) for name, value in given.items()]
    if len({rule.category for rule in rules}) < len(rules):
        raise GlyphsafeError("categories names one category twice, in different letter case: keep one.")
    return tuple(sorted(rules))


def _read_rule(category: str, value: object) -> Rule:
    if category not in CATEGORIES:
        raise GlyphsafeError(f"There is no category {category!r}: use {', '.join(CATEGORIES)}.")
    given = value if isinstance(value, Mapping) else {"action": value}
    parts: dict[str, Any] = {str(name).lower(): part for name, part in given.items()}
    if unknown := sorted(parts.keys() - {"action", "threshold"}):
        raise GlyphsafeError(f"{category} has the unknown key {unknown[0]!r}: use action or threshold.")
    action, threshold = str(parts.get("action", "block")).strip().lower(), parts.get("threshold")
    if action not in ACTIONS:
        raise GlyphsafeError(f"There is no action {action!r} for {category}: use {', '.join(ACTIONS)}.")
    if threshold is not None and (type(threshold) not in (int, float) or not 0 <= threshold <= 1):
        raise GlyphsafeError(f"The threshold of {category} must be a number from 0 to 1.")
    return Rule(category, action, threshold)
