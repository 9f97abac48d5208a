"""Which words count as offensive by default."""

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


@cache
def offensive_words() -> tuple[str, ...]:
    """The English list of the badwords-py package, less the spared entries."""
    entries = files("badwords").joinpath("resource/words/en.txt").read_text(encoding="utf-8").splitlines()
    return tuple(entry for entry in entries if entry and entry not in SPARED)
