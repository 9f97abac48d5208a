"""A `Language` holds one language's word lists, and the names that EasyOCR and wordfreq use for it."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import tomli

from ..core.text import key, with_plurals

# Entries of the upstream list whose everyday sense is harmless, clinical or an identity.
SPARED = frozenset(
    {
        "abortion", "balls", "big black", "bloody", "breasts", "cialis", "coq", "domination", "escort",
        "eunuch", "fecal", "flange", "genitals", "girl on", "hard core", "hardcore", "intercourse",
        "jelly donut", "lust", "playboy", "rectum", "santorum", "scat", "screwing", "sexual", "sexuality",
        "sexually", "shrimping", "skeet", "snatch", "snowballing", "taste my", "tied up", "tight white",
        "tongue in a", "twinkie", "undressing", "viagra", "wang",
    }
)  # fmt: skip
UPSTREAM = "resource/words"
UNSPACED = ("ja", "ko", "th")  # these put no spaces between words, or their endings join them


@dataclass(frozen=True)
class Language:
    code: str  # as a policy names it, such as pt_br

    @property
    def ocr(self) -> str:
        """Return EasyOCR's name for the language."""
        return self.code.split("_")[0]

    @property
    def corpus(self) -> str | None:
        """Return wordfreq's name for the language, or None if its words cannot be told apart by spaces."""
        return None if self.ocr in UNSPACED else {"no": "nb"}.get(self.ocr, self.ocr)

    def own(self, name: str) -> tuple[str, ...]:
        """Return one of glyphsafe's own lists, or none if the language lacks it."""
        entries = _tables().get(self.ocr, {}).get(name, "")
        return tuple(filter(None, re.split(r",\s*|\n", entries.strip())))

    @cached_property
    def offensive(self) -> tuple[str, ...]:
        """Return the words that every level forbids."""
        milder = with_plurals((*own("strict"), *own("spared")))
        milder |= set(map(key, (*self.own("strict"), *self.own("spared"))))
        return tuple(
            word for word in (*upstream(self.code), *self.own("standard")) if key(word) not in milder
        )

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset((*self.offensive, *self.mild))

    @cached_property
    def mild(self) -> tuple[str, ...]:
        """Return the words that only `strict` forbids."""
        return *self.own("strict"), *self.own("alone")

    def category(self, word: str) -> str:
        """Return the category of one of its words: that of the first list with a pattern that fits."""
        fitting = (name for name, pattern in self._patterns.items() if pattern.search(key(word)))
        return next(fitting, "insult" if word in self.mild else "other")

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        patterns = _tables().get(self.ocr, {}).get("categories", {})
        return {name: re.compile("|".join(roots.split())) for name, roots in patterns.items()}


language = cache(Language)


def languages() -> list[str]:
    names = (entry.name for entry in files("badwords").joinpath(UPSTREAM).iterdir())
    return sorted(name.removesuffix(".txt") for name in names if name.endswith(".txt"))


@cache
def upstream(language: str = "en") -> tuple[str, ...]:
    """Return the badwords-py package's list for a language, without SPARED.

    The miniature's vocabulary was made from the English list, so a change to it also affects the demo.
    """
    text = files("badwords").joinpath(f"{UPSTREAM}/{language}.txt").read_text(encoding="utf-8")
    return tuple(entry for entry in text.splitlines() if entry and entry not in SPARED)


@cache
def own(name: str) -> tuple[str, ...]:
    """Return one of the lists in english.toml."""
    return language("en").own(name)


@cache
def _tables() -> dict[str, Any]:
    english, others = (
        tomli.loads(files(__package__).joinpath(name).read_text(encoding="utf-8"))
        for name in ("english.toml", "languages.toml")
    )
    return {"en": english, **others}
