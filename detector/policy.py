"""A policy says which words count as offensive. The same one serves checking, scanning and training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import GlyphsafeError
from ..core.text import key, with_plurals
from ..core.text_files import read_toml
from . import languages as lists

FORMAT_VERSION = 1
LEVELS = ("standard", "strict")
KEYS = ("format_version", "level", "languages", "block", "allow")
DIGITS = str.maketrans("15", "is")  # as the upstream list uses them for letters


@dataclass(frozen=True)
class Policy:
    """A policy forbids the words of its level and languages, and those in `block`. `allow` overrides both."""

    level: str = "standard"
    languages: Sequence[str] = ("en",)
    block: Sequence[str] = field(default=(), repr=False)
    allow: Sequence[str] = field(default=(), repr=False)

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
        block, allow = _entries(self.block, "block"), _entries(self.allow, "allow")
        for name, value in {"level": level, "languages": languages, "block": block, "allow": allow}.items():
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


def listed(policy: Policy) -> dict[str, str]:
    """Return each word and phrase that a policy forbids, with the reason that a finding gives for it."""
    english = "en" in policy.languages
    mild = lists.own("strict")
    milder = with_plurals((*mild, *lists.own("spared")))
    words = [word for language in policy.languages for word in lists.upstream(language)]
    reasons = {
        word: "listed" for word in (*words, *lists.own("standard") * english) if key(word) not in milder
    }
    if policy.level == "strict" and english:
        reasons |= dict.fromkeys((*mild, *lists.own("alone")), "mild")
    reasons |= dict.fromkeys(policy.block, "blocked")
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
    entries = dict.fromkeys(" ".join(value.lower().split()) for value in values if value.strip())
    if not all(map(key, entries)):
        raise GlyphsafeError(f"An entry of {name} has no letter or digit, so it could never match.")
    return tuple(entries)
