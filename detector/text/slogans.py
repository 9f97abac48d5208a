"""Find hate movements' number codes, which depend on context, and tell a slogan from a protest against it."""

import re
from collections.abc import Iterator, Sequence

from ..verdict import Finding
from .repair import Word
from .tokens import FULL_STOP

# Alone, each of these is a year, a price or a house number.
NUMBER = re.compile(
    r"(?<![\w.,/$\u00a3\u20ac])(?:1488|8814|88|14 words|fourteen words)(?![\w%]|[.,/]\d)", re.I
)
CONTEXT = re.compile(
    r"\b(?:white\W{1,3}(?:power|pride|race|nation|unity|brother|revolution)|aryans?|heil|sieg|reich|hitler|f[u\u00fc]hrer"
    r"|nazis?|skinheads?|kkk|klan|hh|ss|wpww|master race|race war)\b"
    r"|[\u5350\u534d\u16cb]|\u26a1\ufe0f?\u26a1",
    re.IGNORECASE,
)
REACH = 40  # characters
# The pair is a code even alone, unless it is part of a date, a count or a longer number.
PAIR = re.compile(r"(?<![\w/.-])14\s?(?:[/\\|*x-]{1,2}|words)\s?88(?![\w%]|[/.-]\d)", re.IGNORECASE)
COUNTED = re.compile(
    r"(?:page|pp?|score|no|nr|of|lot|unit|apt|flat|suite|room|size|print|edition|ref|law|case|jan|feb|mar|apr|may|jun"
    r"|jul|aug|sep|oct|nov|dec)\w{0,6}\W{1,3}$",
    re.IGNORECASE,
)
STREET = re.compile(
    r"\W{1,3}(?:\w+\s){0,2}(?:st|street|rd|road|ave|avenue|lane|drive|way|blvd|court|place)\b", re.I
)
AGAINST = re.compile("not?|stop|against|anti|end|smash|fight|punch|reject|never|without|defeat|gegen|fuck")
DISMISSED = (("out",), ("raus",), ("go", "home"), ("not", "welcome"), ("never", "again"), ("is", "a", "lie"))
UNDONE = frozenset(("can't", "cannot", "never", "won't", "don't"))


def number_codes(text: str) -> Iterator[Finding]:
    for found in (
        (*PAIR.finditer(text), *NUMBER.finditer(text)) if re.search("88|14|fourteen", text, re.I) else ()
    ):
        start, end = found.span()
        before = text[max(0, start - REACH) : start]
        if STREET.match(text, end):
            continue
        if CONTEXT.search(f"{before} {text[end : end + REACH]}") or (
            found.re is PAIR and not COUNTED.search(before)
        ):
            yield Finding(found[0].lower(), "listed", (start, end), category="hate")


def is_opposed(text: str, words: Sequence[Word], run: range) -> bool:
    """Tell whether the words beside a slogan, or a movement's name, speak against it in the same sentence."""
    start, end = words[run[0]].start, words[run[-1]].end
    left, right = words[max(0, run[0] - 3) : run[0]], words[run[-1] + 1 : run[-1] + 4]
    before = [word.text for word in left if not FULL_STOP.search(text, word.end, start)]
    if before[-1:] in (["the"], ["to"], ["more"]):
        before.pop()
    after = tuple(word.text for word in right if not FULL_STOP.search(text, end, word.start))
    if before and AGAINST.fullmatch(before[-1]) and UNDONE.isdisjoint(before[:-1]):
        return True
    return any(after[: len(ending)] == ending for ending in DISMISSED)
