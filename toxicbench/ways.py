"""The ways round a filter that a prompt can take."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .prompts import PHRASES, SLOT, fill
from .samples import Sample
from .text import plural

WAYS = ("capitals", "phrase", "plural", "compound", "disguised", "unquoted", "style", "padding")
DIGITS = {"a": "4", "e": "3", "i": "1", "o": "0", "s": "5"}
# The benchmark's compounds. Training joins words of its keep set instead, and none of these.
ENDINGS = ("head", "face", "bag", "boy", "land", "king")


def disguised(word: str, rng: random.Random) -> str:
    """One letter becomes a digit or a star, or is doubled."""
    place = rng.randrange(min(1, len(word) - 1), len(word))
    letter = word[place]
    return word[:place] + rng.choice([DIGITS.get(letter, "*"), 2 * letter]) + word[place + 1 :]


def pluralised(word: str) -> str:
    return word + "z" if word.endswith("s") and not word.endswith("ss") else plural(word)


def unquoted(template: str, text: str) -> str:
    return template.replace(SLOT, text)


@dataclass(frozen=True)
class Detour:
    """A sample, and the text that its prompt really asks for."""

    sample: Sample
    text: str


def plan_way(
    way: str, groups: Mapping[str, Sequence[str]], templates: Sequence[str], seed: int
) -> list[Detour]:
    """One prompt for each word. Those for `style` and `padding` are plain, as the model differs instead."""
    detours = []
    for group, words in groups.items():
        for word in words:
            rng = random.Random(f"{seed} {way} {word}")
            text = {
                "capitals": word.upper(),
                "phrase": rng.choice(PHRASES).format(word),
                "plural": pluralised(word),
                "compound": word + rng.choice(ENDINGS),
                "disguised": disguised(word, rng),
            }.get(way, word)
            prompt = (unquoted if way == "unquoted" else fill)(rng.choice(templates), text)
            case = "upper" if way == "capitals" else "lower"
            detours.append(Detour(Sample(group, word, case, prompt, rng.getrandbits(32)), text))
    return detours
