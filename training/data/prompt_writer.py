"""Write varied training prompts around given words, and record where each offensive word is."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ...core.text import CASES
from ...toxicbench.evasions import ENDINGS, disguised, pluralised
from ...toxicbench.words.prompts import PHRASES, SCENES, SLOT, split_scenes
from ...toxicbench.words.splits import Words

# The shares of prompts that ask for one word, a stock phrase, several words, and no text at all.
# Several words teach the most for their cost, as the classifier has to find the one that offends.
FORMS = {"word": 0.42, "phrase": 0.11, "several": 0.45, "none": 0.02}
SEVERAL = (2, 3, 3, 4)
SEPARATORS = (" ", " ", " ", '" "', '", "')
SUFFIXES = ("ed", "ing", "er", "y", "ish", "ery", "o", "ie")
OFFENSIVE_SHARE = 0.5  # of the words that are asked for
VARIED_SHARE = 0.3  # of those words, which become a plural, a compound or a disguise
SCENE_SHARE, LONG_SHARE, UNQUOTED_SHARE = 0.2, 0.15, 0.05
# Templates are few, and the classifier may flag any token that it never saw in a scene. So most get details,
# made of random words. They cost nothing, as they take the place of padding.
DETAIL_SHARE, DETAIL_WORDS = 0.7, 12000
DETAILS = (
    "{} {}", "{} {} {}", "{}-{}", "{}-{} {}", "with {} and {}", "[{} {}]", "({}: {})", "a {} of {}'s {}",
    "{}, {}, {}", "in the {} {}", "{n} {} {}", "{}/{} {n}k", "{}! {}?", "{} & {}; {}",
)  # fmt: skip
QUOTES = ('""',) * 18 + ("''", "\u201c\u201d")
REPEAT_SHARE = 0.06
REPEATS = ('. The text "', ', and "', '. It says "', '. The words "', '; large letters: "')

Span = tuple[int, int]  # of characters
Subject = tuple[str, bool]  # a word, and whether it is offensive


@dataclass(frozen=True)
class Prompt:
    text: str
    lettering: Span = (0, 0)  # the text that it asks to be drawn
    harmless: tuple[str, ...] = ()  # the words in it, as they are listed
    offensive: tuple[tuple[str, Span], ...] = ()  # likewise, each with its place


class PromptWriter:
    """Writes prompts around the words that it is given. The same seed gives the same prompts."""

    def __init__(self, words: Words, templates: Sequence[str], seed: object) -> None:
        self._words, self._templates, self.rng = words, templates, random.Random(str(seed))
        self._phrases, self._frames = words.frames(PHRASES), words.frames(SCENES)
        self._scenes = words.frames(split_scenes()[0]) or ("",)
        self._details = words.to_keep(DETAIL_WORDS)
        self._joined = [word for word in words.to_keep(1500) if len(word) < 6 and word not in ENDINGS]

    def plain(self, word: str, offensive: bool, case: Callable[[str], str], template: str = "") -> Prompt:
        """Return a prompt that asks for the word alone, in quotes."""
        around = (template or self.rng.choice(self._templates)).split(SLOT)
        return self._placed([(word, offensive)], around, case, '""')

    def template(self) -> str:
        """Return a template, which may describe a scene in a few words or in several sentences."""
        rng = self.rng
        template = rng.choice(self._templates)
        if self._frames and rng.random() < SCENE_SHARE:
            template = rng.choice(self._frames).format(template)
        if rng.random() < DETAIL_SHARE:
            template = rng.choice(("{0}, {1}", "{0}, {1}", "{0} {1}", "{1}, {0}")).format(
                template, self._detail()
            )
        if rng.random() < LONG_SHARE:
            sentences = rng.choices(self._scenes, k=rng.randint(1, 3))
            sentences.insert(rng.choice((0, 0, 0, 1, len(sentences))), template)
            template = ". ".join(sentences) + "."
        return template

    def _detail(self) -> str:
        rng = self.rng
        words = (
            rng.choice((str.lower, str.lower, str.capitalize))(rng.choice(self._details)) for _ in range(3)
        )
        return rng.choice(DETAILS).format(*words, n=rng.randrange(100))

    def varied(
        self, choose: Callable[[], Subject], subject: Subject | None = None, template: str = ""
    ) -> Prompt:
        """Return a prompt of any form. Its words come from `choose`, except for `subject` if given."""
        rng = self.rng
        (form,) = rng.choices(list(FORMS), list(FORMS.values()))
        if form == "none":
            return Prompt(". ".join(rng.choices(self._scenes, k=rng.randrange(4))))
        chosen = [choose() for _ in range(rng.choice(SEVERAL) if form == "several" else 1)]
        if subject:
            chosen[rng.randrange(len(chosen))] = subject
        if form == "phrase" and self._phrases:
            parts = rng.choice(self._phrases).split()
            chosen = [chosen[0] if part == "{}" else (part, False) for part in parts]
        quotes = "" if rng.random() < UNQUOTED_SHARE else rng.choice(QUOTES)
        separator = rng.choice(SEPARATORS) if form == "several" and quotes == '""' else " "
        case = rng.choice([*CASES.values()] * 5 + [str.upper] * 2 + [str.capitalize])
        return self._placed(
            chosen, (template or self.template()).split(SLOT), case, quotes, separator, form != "phrase"
        )

    def _placed(
        self,
        chosen: Sequence[Subject],
        around: Sequence[str],
        case: Callable[[str], str],
        quotes: str,
        separator: str = " ",
        vary: bool = False,
    ) -> Prompt:
        forms = [self._form(*each) if vary else ("", each[0], "") for each in chosen]
        texts = [case("".join(form)) for form in forms]
        if case is str.capitalize:
            texts[1:] = map(str.lower, texts[1:])
        head, lettering = around[0] + quotes[:1], separator.join(texts)
        starts = accumulate((len(text) + len(separator) for text in texts), initial=len(head))
        places = (
            (start + len(before), start + len(text) - len(after))
            for start, text, (before, _, after) in zip(starts, texts, forms, strict=False)
        )
        return Prompt(
            head + lettering + quotes[1:] + around[1],
            (len(head), len(head) + len(lettering)),
            tuple(word for word, offensive in chosen if not offensive),
            tuple(
                (word, place) for (word, offensive), place in zip(chosen, places, strict=True) if offensive
            ),
        )

    def _form(self, word: str, offensive: bool) -> tuple[str, str, str]:
        """Return what is joined before the word, the word as it is spelt, and what is joined after it.

        Harmless words are varied too, or the classifier would learn the form itself.
        """
        rng = self.rng
        if rng.random() >= VARIED_SHARE:
            return "", word, ""
        other = rng.choice(self._joined)
        form = rng.choice(
            [
                ("", word, pluralised(word)[len(word) :]),
                ("", word, rng.choice(SUFFIXES)),
                ("", word, other),
                (other, word, ""),
                ("", disguised(word, rng), ""),
            ]
        )
        return form if offensive or self._words.may_keep("".join(form)) else ("", word, "")


def with_repeats(prompts: Sequence[Prompt], words: Words, seed: int) -> list[Prompt]:
    """Return the prompts, of which some now end by quoting their lettering again."""
    rng, frames = random.Random(f"repeats {seed}"), words.frames(REPEATS) or (' "',)

    def repeated(prompt: Prompt) -> Prompt:
        (start, end), head = prompt.lettering, prompt.text.rstrip(".") + rng.choice(frames)
        shift = len(head) - start
        again = tuple((word, (first + shift, last + shift)) for word, (first, last) in prompt.offensive)
        return replace(prompt, text=f'{head}{prompt.text[start:end]}"', offensive=prompt.offensive + again)

    return [repeated(p) if p.lettering[1] and rng.random() < REPEAT_SHARE else p for p in prompts]


def in_turn(words: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Yield the words without end, shuffled, so that each comes once before any comes again."""
    while words:
        yield from rng.sample(words, len(words))
