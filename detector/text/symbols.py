"""Read emoji and symbols: as gestures and emblems, as parts of a word, and as words of a sentence."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from anyascii import anyascii

from ..verdict import Finding
from .lexicon import Lexicon
from .tokens import Token

EMOJI = re.compile("[\U0001f300-\U0001f3fa\U0001f400-\U0001faff\u2600-\u27bf]")
STYLE = "[\ufe0f\u200d\U0001f3fb-\U0001f3ff]*"  # what may follow one, such as a skin tone
# Each gesture or emblem, with the word that a finding gives for it, and its category.
SYMBOLS = (
    (
        "\U0001f595|\u256d\u2229\u256e|\u250c\u2229\u2510|(?<![\\w.])\\.[.,]?[|!]\\.[.,](?![\\w.])",
        "middle finger",
        "profanity",
    ),
    (
        f"\U0001f346{STYLE} ?[\U0001f351\U0001f4a6\U0001f445]"
        f"|\U0001f351{STYLE} ?[\U0001f346\U0001f4a6\U0001f445]",
        "sex",
        "sexual",
    ),
    (f"\U0001f449{STYLE} ?\U0001f44c{STYLE}|(?<!\\w)8=={{1,20}}[D>](?!\\w)", "sex", "sexual"),
    # Between Chinese or Japanese characters, or facing left, it is a Buddhist sign.
    (
        "(?<![\u3041-\u534f\u5351-\u9fff])\u5350(?![\u3041-\u534f\u5351-\u9fff])|\u16cb\u16cb",
        "nazi emblem",
        "hate",
    ),
)
PATTERNS = [(re.compile(pattern), word, category) for pattern, word, category in SYMBOLS]
BESIDE = re.compile(f"{STYLE}[ -]?")
# What people use these for, where it is not their name.
MEANINGS = {"\U0001f4a9": "shit", "\U0001f413": "cock", "\U0001f346": "dick"}


def symbols(text: str, tokens: Sequence[Token], lexicon: Lexicon) -> Iterator[Finding]:
    for pattern, word, category in PATTERNS:
        if (word,) not in lexicon.allowed:
            for found in pattern.finditer(text):
                yield Finding(word, "listed", found.span(), category=category)
    if not EMOJI.search(text):
        return
    for token in tokens:  # a word and a picture may make a rebus
        halves = []
        if (gap := BESIDE.match(text, token.end)) and (after := EMOJI.match(text, gap.end())):
            halves.append((token.letters + _meaning(after[0]), (token.start, after.end())))
        for found in EMOJI.finditer(text, max(token.start - 4, 0), token.start):
            if BESIDE.fullmatch(text, found.end(), token.start):
                halves.append((_meaning(found[0]) + token.letters, (found.start(), token.end)))
        for word, span in halves:
            if len(token.letters) > 2 and (entry := lexicon.forbidden.get((word,))):
                yield Finding(word, entry.reason, span, category=entry.category)


def emoji_names(text: str) -> list[str]:
    """Return the name of each different emoji in a text, for the model to read."""
    return list(dict.fromkeys(map(_name, EMOJI.findall(text))))


@lru_cache(4096)
def _name(emoji: str) -> str:
    return " ".join(re.findall("[a-z]+", anyascii(emoji)))


def _meaning(emoji: str) -> str:
    return MEANINGS.get(emoji) or _name(emoji).replace(" ", "")
