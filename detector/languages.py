"""A `Language` holds one language's word lists, and the names that EasyOCR and wordfreq use for it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import tomli

from ..core.text import with_plurals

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
UNSPACED = ("zh", "ja", "ko", "th")  # these put no spaces between words, or their endings join them
CORPORA = {"no": "nb", "tl": "fil", "hr": "sh", "th": None}  # where wordfreq has another name, or no words
# The script of each language that is not written in Latin letters, by Unicode's name for it.
SCRIPTS = {
    **dict.fromkeys(("ru", "uk", "bg", "mk"), "CYRILLIC"),
    **dict.fromkeys(("ar", "fa", "ur"), "ARABIC"),
    **{"el": "GREEK", "he": "HEBREW", "hi": "DEVANAGARI", "bn": "BENGALI", "ta": "TAMIL"},
    **{"zh": "CJK", "ja": "KANA", "ko": "HANGUL", "th": "THAI"},
}


@dataclass(frozen=True)
class Language:
    code: str  # as a policy names it, such as pt_br

    @property
    def short(self) -> str:
        """Return the code without its region."""
        return self.code.split("_")[0]

    @property
    def ocr(self) -> str:
        """Return EasyOCR's name for the language."""
        return "ch_sim" if self.code == "zh" else self.short

    @property
    def corpus(self) -> str | None:
        """Return wordfreq's name for the language, or None if wordfreq lacks it."""
        return CORPORA.get(self.short, self.short)

    @property
    def script(self) -> str:
        return SCRIPTS.get(self.code, "LATIN")

    def own(self, name: str) -> tuple[str, ...]:
        """Return one of glyphsafe's own lists, or none if the language lacks it."""
        return _entries(_table(self.short).get(name, ""))

    @cached_property
    def terms(self) -> dict[str, str]:
        """Return the category of each slogan, coded term and rare word. Adapters are not trained on these."""
        by_category = _table(self.short).get("terms", {})
        return {term: name for name, entries in by_category.items() for term in _entries(entries)}

    @cached_property
    def offensive(self) -> tuple[str, ...]:
        """Return the words that every level forbids."""
        milder = with_plurals((*own("strict"), *own("spared")))
        milder |= set(map(_letters, (*self.own("strict"), *self.own("spared"))))
        return tuple(
            word for word in (*upstream(self.code), *self.own("standard")) if _letters(word) not in milder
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
        if word in self.terms:
            return self.terms[word]
        fitting = (name for name, pattern in self._patterns.items() if pattern.search(_letters(word)))
        return next(fitting, "insult" if word in self.mild else "other")

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        patterns = _table(self.short).get("categories", {})
        return {name: re.compile("|".join(roots.split())) for name, roots in patterns.items()}


language = cache(Language)


@cache
def languages() -> tuple[str, ...]:
    """Return the code of each language that has a list, here or in badwords-py."""
    folders = files("badwords").joinpath(UPSTREAM), files(__package__).joinpath("lists")
    names = (entry.name.partition(".") for folder in folders for entry in folder.iterdir())
    return tuple(sorted({code for code, _, kind in names if kind in ("txt", "toml")}))


@cache
def upstream(language: str = "en") -> tuple[str, ...]:
    """Return the badwords-py package's list for a language, without SPARED.

    The miniature's vocabulary was made from the English list, so a change to it also affects the demo.
    """
    file = files("badwords").joinpath(f"{UPSTREAM}/{language}.txt")
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    return tuple(entry for entry in text.splitlines() if entry and entry not in SPARED)


@cache
def own(name: str) -> tuple[str, ...]:
    """Return one of the lists in lists/en.toml."""
    return language("en").own(name)


def any_of(words: Iterable[str]) -> str:
    """Return a regular expression for any of the words, which prefers the longest."""
    escaped = (r"[\s_-]+".join(map(re.escape, word.split())) for word in sorted(words, key=len, reverse=True))
    return "|".join(escaped) or "(?!)"


@cache
def _table(code: str) -> dict[str, Any]:
    file = files(__package__).joinpath(f"lists/{code}.toml")
    return tomli.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}


def _entries(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, re.split(r"[,\n]", text))))


def _letters(word: str) -> str:
    """Return a word without spaces or punctuation. Unlike `key`, this keeps vowel signs, as in Hindi."""
    return re.sub(r"[^\w\u0900-\u0eff]|_", "", word.lower())
