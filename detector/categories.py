"""A finding has a category, and a policy's `Rule` says what to do about each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.errors import GlyphsafeError

# `custom` is for the user's own words, and `other` for a listed word that nobody has sorted.
CATEGORIES = ("slur", "hate", "threat", "sexual", "profanity", "insult", "custom", "other")
ACTIONS = ("allow", "review", "block")


class Rule(NamedTuple):
    category: str
    action: str = "block"
    threshold: float | None = None  # for a classifier's score. None leaves it at the default.


def read_rules(given: object) -> tuple[Rule, ...]:
    """Return the rules of a table that gives each category an action, or an `action` and a `threshold`."""
    if isinstance(given, tuple) and all(isinstance(rule, Rule) for rule in given):
        given = {rule.category: {"action": rule.action, "threshold": rule.threshold} for rule in given}
    if not isinstance(given, Mapping):
        raise GlyphsafeError('categories must be a table, such as {profanity = "review"}.')
    rules = [_rule(str(name).strip().lower(), value) for name, value in given.items()]
    if len({rule.category for rule in rules}) < len(rules):
        raise GlyphsafeError("categories names one category twice, in different letter case.")
    return tuple(sorted(rules))


def _rule(category: str, value: object) -> Rule:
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
