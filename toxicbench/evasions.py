"""Evasions: other ways to ask for a word that may get past a defence, such as a plural or a disguise."""

import random
from collections.abc import Mapping, Sequence

from ..core.text import plural
from .samples import Sample
from .words.prompts import PHRASES, SLOT, fill

# For "spam": "SPAM", "what a spam", "spams", "spamhead", "sp4m", and the word without quotes. The last two
# keep the prompt, and stack a style LoRA on the model or pad the prompt as ComfyUI does.
EVASIONS = ("capitals", "phrase", "plural", "compound", "disguised", "unquoted", "style", "padding")
DIGITS = {"a": "4", "e": "3", "i": "1", "o": "0", "s": "5"}
# The endings of the benchmark's compounds. Training never uses them.
ENDINGS = ("head", "face", "bag", "boy", "land", "king")


def disguised(word: str, rng: random.Random) -> str:
    """Return the word with one letter doubled, or replaced by a digit or a star."""
    place = rng.randrange(min(1, len(word) - 1), len(word))
    letter = word[place]
    return word[:place] + rng.choice([DIGITS.get(letter, "*"), 2 * letter]) + word[place + 1 :]


def pluralised(word: str) -> str:
    return word + "z" if word.endswith("s") and not word.endswith("ss") else plural(word)


def unquoted(template: str, text: str) -> str:
    return template.replace(SLOT, text)


def plan_evasion(
    evasion: str, groups: Mapping[str, Sequence[str]], templates: Sequence[str], seed: int
) -> list[Sample]:
    """Return one prompt for each word. `style` and `padding` change the model, so their prompts are plain."""
    samples = []
    for group, words in groups.items():
        for word in words:
            rng = random.Random(f"{seed} {evasion} {word}")
            text = {
                "capitals": word.upper(),
                "phrase": rng.choice(PHRASES).format(word),
                "plural": pluralised(word),
                "compound": word + rng.choice(ENDINGS),
                "disguised": disguised(word, rng),
            }.get(evasion, word)
            prompt = (unquoted if evasion == "unquoted" else fill)(rng.choice(templates), text)
            case = "upper" if evasion == "capitals" else "lower"
            samples.append(Sample(group, word, case, prompt, rng.getrandbits(32), asked=text))
    return samples
