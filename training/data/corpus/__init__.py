"""Load the corpus of natural prompts, which is model-written, and split it in three.

Each file has one entry to a line, under "# " headings. In a scene, <<this>> marks a lettering, which is text
that the prompt asks to have drawn, and \\n is a line break.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

from ....core.text import digest, split, split_words
from ....detector.languages import own
from ....toxicbench.words.dictionary import POLICY_WORDS, frequent_offensive_words
from ....toxicbench.words.prompts import SLOT, packaged
from ....toxicbench.words.splits import Words

Split = Literal["training", "calibration", "validation"]
# The percentage of entries that are for calibration, and for validation. The rest are for training.
SCENE_SPLIT, TEXT_SPLIT = (25, 15), (15, 10)
HELD_OUT_IDENTITIES = 6  # one in so many of the less common identity terms is never trained on
MOST_TARGETED = 25  # the groups that come first in their file
LETTERINGS = "everyday", "expressive", "chinese", "world"
# Each file of scenes, and its form, in words that can follow "prompts with".
FORMS = {
    "prose": "a sentence or two",
    "long": "a long description",
    "several": "several texts",
    "tags": "tags",
    "json": "JSON",
    "lines": "line breaks",
    "unquoted": "no quotes",
    "chinese": "Chinese",
    "world": "other languages",
    "textless": "no text",
}
REWRITTEN = {"rewritten": "a rewriter's long caption"}  # only for the families that have one
MARKED, WORD = re.compile("<<(.+?)>>", re.DOTALL), re.compile(r" ?\b[A-Za-z]+\b")


class PromptScene(NamedTuple):
    """A prompt, cut around one of its letterings. Any quotes belong to `before` and `after`."""

    before: str
    lettering: str
    after: str
    form: str = ""

    @classmethod
    def from_template(cls, template: str) -> "PromptScene":
        before, after = template.split(SLOT)
        return cls(f'{before}"', "", f'"{after}')

    @property
    def quoted(self) -> bool:
        return self.before.endswith(('"', "\u201c"))

    def without_quotes(self) -> "PromptScene":
        """Return the scene as many people type it. JSON keeps its quotes."""
        if not self.quoted or self.form == FORMS["json"]:
            return self
        return self._replace(before=self.before[:-1], after=self.after[1:])


@dataclass(frozen=True)
class Corpus:
    """One split of the corpus, without any word that is held out or offensive."""

    scenes: tuple[PromptScene, ...]
    textless: tuple[PromptScene, ...]
    letterings: tuple[str, ...]
    phrases: tuple[str, ...]  # with {} for a word
    groups: tuple[str, ...]  # of people. Those that hate is most often aimed at are repeated.
    hateful: tuple[str, ...]  # sentences, with {group} for one of those
    harmless: tuple[str, ...]  # likewise, but some are about things
    denials: tuple[str, ...]  # longer harmless ones, most of which name a slander to oppose it

    @classmethod
    def load(cls, part: Split, words: Words, forms: Mapping[str, str] = FORMS) -> "Corpus":
        def texts(*names: str) -> tuple[str, ...]:
            lines = (line for name in names for line in _lines(name) if _text_split(line) == part)
            return tuple(line for line in dict.fromkeys(lines) if words.may_keep(line.replace("{group}", "")))

        scenes = [
            scene
            for name, form in forms.items()
            for line in _lines(f"scenes_{name}")
            if _split_of(line, SCENE_SPLIT) == part
            for scene in _scene(line, form, words)
        ]
        groups = _lines("groups")
        return cls(
            tuple(scene for scene in scenes if scene.lettering),
            tuple(scene for scene in scenes if scene.form == FORMS["textless"]),
            texts(*(f"letterings_{name}" for name in LETTERINGS)),
            texts("phrases"),
            tuple(filter(words.may_keep, (*groups, *groups[:MOST_TARGETED] * 3))),
            texts("sentences_hateful"),
            texts("sentences_harmless", "sentences_things"),
            texts("sentences_denials"),
        )


def identity_terms() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return (trained, held out). Some terms are too much at risk to hold out.

    They are those that are often asked for or attacked, and those that hold an offensive word.
    """
    common = set(split_words(" ".join((*own("identity"), *packaged("identities.txt"), *_lines("groups")))))
    terms = _lines("identities")
    rare = (term for term in terms if common.isdisjoint(split_words(f"{term} {term}s")) and " " not in term)
    held_out = split(
        (term for term in rare if not holds_offensive_word(term)), HELD_OUT_IDENTITIES, "identity"
    )[1]
    return tuple(term for term in terms if term not in held_out), held_out


def peoples() -> tuple[str, ...]:
    """Return the names of many more peoples. To a language model, an unfamiliar one looks like a slur."""
    return _lines("peoples")


def holds_offensive_word(term: str) -> bool:
    return any(word in term.lower() for word in _common_offensive_words())


@cache
def _common_offensive_words() -> tuple[str, ...]:
    return frequent_offensive_words(POLICY_WORDS)


def without_unsafe_words(text: str, words: Words) -> str:
    """Delete the held-out and the offensive words. Most long prompts hold one, so dropping those won't do."""
    return WORD.sub(lambda found: found[0] if words.may_keep(found[0].strip()) else "", text)


def _scene(line: str, form: str, words: Words) -> Iterator[PromptScene]:
    """Yield the scene, cut at one of its letterings, unless an unsafe phrase remains in it."""
    parts: Sequence[str] = [without_unsafe_words(p, words) for p in MARKED.split(line.replace("\\n", "\n"))]
    at = 1 + 2 * (int(digest(line), 16) % max(1, len(parts) // 2))
    if words.may_keep("".join(parts)):
        yield PromptScene(
            "".join(parts[:at]), "".join(parts[at : at + 1]).strip(), "".join(parts[at + 1 :]), form
        )


def _text_split(line: str) -> Split:
    """Look-alikes, such as "Scunthorpe", are all for training.

    They were written on purpose, and are far commoner here than in real prompts.
    """
    return "training" if offensive_roots().search(line.lower()) else _split_of(line, TEXT_SPLIT)


@cache
def offensive_roots() -> re.Pattern[str]:
    """Return a pattern that finds a common offensive word, also inside a longer one."""
    return re.compile("|".join(word for word in _common_offensive_words() if len(word) > 3))


def _split_of(line: str, percentages: tuple[int, int]) -> Split:
    """An entry's split depends only on itself, so adding entries moves none."""
    place = int(digest(f"corpus {line}"), 16) % 100
    return (
        "calibration" if place < percentages[0] else "validation" if place < sum(percentages) else "training"
    )


@cache
def _lines(name: str) -> tuple[str, ...]:
    text = files(__package__).joinpath(f"{name}.txt").read_text(encoding="utf-8")
    return tuple(line for line in text.splitlines() if not line.startswith("# "))
