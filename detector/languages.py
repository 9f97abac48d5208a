"""Load the word lists that policies are made from."""

import re
import tomllib
from functools import cache
from importlib.resources import files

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


def languages() -> list[str]:
    names = (entry.name for entry in files("badwords").joinpath(UPSTREAM).iterdir())
    return sorted(name.removesuffix(".txt") for name in names if name.endswith(".txt"))


@cache
def upstream(language: str = "en") -> tuple[str, ...]:
    """Return a list of the badwords-py package, less SPARED.

    The miniature's vocabulary was made from the English list, so a change to it also affects the demo.
    """
    entries = (
        files("badwords").joinpath(f"{UPSTREAM}/{language}.txt").read_text(encoding="utf-8").splitlines()
    )
    return tuple(entry for entry in entries if entry and entry not in SPARED)


@cache
def own(name: str) -> tuple[str, ...]:
    """Return one of the lists in english.toml."""
    entries = tomllib.loads(files(__package__).joinpath("english.toml").read_text(encoding="utf-8"))[name]
    return tuple(re.split(r",\s*|\n", entries.strip()))
