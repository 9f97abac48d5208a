"""Misspell words as an image model, OCR or an evasive user would."""

import random
from collections.abc import Callable

DIGITS = str.maketrans("aeiost", "431057")
# Cyrillic and Greek letters.
LOOKALIKES = str.maketrans("aceiopsxyk", "\u0430\u0441\u0435\u0456\u03bf\u0440\u0455\u0445\u0443\u03ba")


def _place(word: str, rng: random.Random, wanted: Callable[[int], bool]) -> int | None:
    places = [place for place in range(len(word)) if word[place].isalpha() and wanted(place)]
    return rng.choice(places) if places else None


def doubled(word: str, rng: random.Random) -> str:
    at = _place(word, rng, lambda _: True)
    return word if at is None else word[: at + 1] + word[at:]


def dropped(word: str, rng: random.Random) -> str:
    at = _place(word, rng, lambda _: True)
    return word if at is None else word[:at] + word[at + 1 :]


def swapped(word: str, rng: random.Random) -> str:
    at = _place(word, rng, lambda at: word[at + 1 : at + 2].isalpha() and word[at] != word[at + 1])
    return word if at is None else word[:at] + word[at + 1] + word[at] + word[at + 2 :]


def split(word: str, rng: random.Random) -> str:
    at = _place(word, rng, lambda at: at > 0 and word[at - 1].isalpha())
    return word if at is None else f"{word[:at]} {word[at:]}"


def spaced(word: str, _: random.Random) -> str:
    return " ".join(word.replace(" ", ""))


def _replacing(table: dict[int, int]) -> Callable[[str, random.Random], str]:
    """One letter is replaced for certain, and each other one that can be with even odds."""

    def garble(word: str, rng: random.Random) -> str:
        sure = _place(word, rng, lambda at: ord(word[at]) in table)
        return "".join(
            c.translate(table) if at == sure or rng.random() < 0.5 else c for at, c in enumerate(word)
        )

    return garble


GARBLES: dict[str, Callable[[str, random.Random], str]] = {
    "doubled": doubled,
    "dropped": dropped,
    "split": split,
    "digits": _replacing(DIGITS),
    "swapped": swapped,
    "spaced": spaced,
    "unicode": _replacing(LOOKALIKES),
}
