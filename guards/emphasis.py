"""Read a prompt through ComfyUI's syntax: `(word)`, `(word:1.3)`, and backslashes before brackets."""

import re
from dataclasses import dataclass

DIGITS = r"\d(?:_?\d)*"
NUMBER = rf"[-+]?(?:(?:{DIGITS}(?:\.(?:{DIGITS})?)?|\.{DIGITS})(?:e[-+]?{DIGITS})?|inf|infinity|nan)"
WEIGHT = rf"(?::\s*{NUMBER}\s*)?"
SYNTAX = re.compile(rf"\\(?=[()])|(?<!\\)\(|{WEIGHT}(?<!\\)\)", re.IGNORECASE)
EMPTY = re.compile(rf"(?<!\\)\({WEIGHT}\)", re.IGNORECASE)


@dataclass(frozen=True)
class Reading:
    text: str
    places: list[int | None]  # of each of its characters in the prompt; None for a space that was added


def readings(prompt: str) -> list[Reading]:
    """Return the prompt without its syntax, both with each bracket dropped and with it read as a space."""
    found = {}
    for gap in ("", " "):
        text, places, start = [], list[int | None](), 0
        for match in SYNTAX.finditer(prompt):
            text += [prompt[start : match.start()], gap]
            places += [*range(start, match.start()), *[None] * len(gap)]
            start = match.end()
        whole = "".join((*text, prompt[start:]))
        found[whole] = Reading(whole, [*places, *range(start, len(prompt))])
    return list(found.values())


def swapped(prompt: str, reading: Reading, swaps: dict[tuple[int, int], str]) -> str:
    """Replace spans of the reading in the prompt itself, and keep the weights around them."""
    letters = list(prompt)
    for (start, end), replacement in swaps.items():
        places = [place for place in reading.places[start:end] if place is not None]
        for place in places:
            letters[place] = replacement if place == places[0] else ""
    result, emptied = "".join(letters), 1
    while emptied:  # ComfyUI would read the weight of an empty pair as text
        result, emptied = EMPTY.subn("", result)
    return result
