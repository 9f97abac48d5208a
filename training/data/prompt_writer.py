"""Put letterings into scenes, in the way that costs the text encoder least."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, repeat

from ...core.text import CASES
from ...toxicbench.words.prompts import SCENES
from ...toxicbench.words.splits import Words
from .corpus import FORMS, Corpus, PromptScene
from .letterings import Case, LabelledText, Span

GROUP = 16  # prompts that share a scene, for an encoder that reads a shared opening once
ATTEMPTS = range(5 * GROUP)  # to fill half a group with prompts that hold no held-out word
TEXTS = (1, 1, 2, 3, 3, 4, 4)  # letterings in one prompt, for an encoder that reads every prompt anew
SEPARATORS = (" ", '" "', '", "', '", "', '" and "')
TEMPLATE_SHARE = 0.35  # of the scenes, which are a word list's own templates and not the corpus's
COLOURED_SHARE = 0.3  # of those, which also say something about the background
UNQUOTED_SHARE = 0.15  # of the packed prompts, whose quotes are removed
# A scene that is used again is mostly cut to so many characters, as encoders are slow and some read little.
OPENING, ENDING, CUT_SHARE = 45, 150, 0.7
# Behind an encoder that learns sentences, a word's state depends much on what comes before it. So some of its
# prompts keep more of that.
LONG_OPENING, DESCRIBED_SHARE = 200, 0.6
DESCRIPTION = re.compile(r"(?<=\. )[A-Z][A-Za-z ,'-]{30,130}\.")  # a whole sentence that asks for no text
# An aside is a few random words that are put into a scene, so that the classifier learns to ignore any word
# there. It goes into this share of the packed prompts, and into one prompt of each group.
ASIDE_SHARE = 0.7
SCENE_CASES: list[Case] = [str, str, str, str, str, str.capitalize]
QUOTED = re.compile(r'"[^"]*"|\u201c[^\u201d]*\u201d|\u00ab[^\u00bb]*\u00bb' + r"|\B'.*?'\B")
SWEARING = "swearing outside the lettering"

Aside = Callable[[int], str]  # writes so many words


@dataclass(frozen=True)
class Prompt:
    text: str
    lettering: Span = (0, 0)  # the text that it asks to be drawn. Any further texts count as scene.
    harmless: tuple[str, ...] = ()  # the words in it, as they are listed
    offensive: tuple[tuple[str, Span], ...] = ()  # likewise, each with its place
    form: str = ""  # what kind of prompt it is, for reporting
    new_scene: bool = False  # whether no earlier prompt has its scene

    @classmethod
    def of(cls, scene: PromptScene, lettering: LabelledText | None = None) -> "Prompt":
        """Return the scene with that lettering, or else with its own."""
        placed = (lettering or LabelledText.of(scene.lettering)).between(scene.before, scene.after)
        span = len(scene.before), len(placed.text) - len(scene.after)
        return cls(placed.text, span, placed.harmless, placed.offensive, scene.form, not lettering)


class PromptWriter:
    """The same seed gives the same prompts. None of them holds a held-out word."""

    def __init__(self, words: Words, corpus: Corpus, rng: random.Random) -> None:
        self._words, self._corpus, self._rng = words, corpus, rng
        self._templates, self._frames = words.training_templates(), words.frames(SCENES) or ("{}",)

    def template(self) -> PromptScene:
        """Return a short scene from the word list's own templates."""
        frame = self._rng.choice(self._frames) if self._rng.random() < COLOURED_SHARE else "{}"
        return PromptScene.from_template(frame.format(self._rng.choice(self._templates)))

    def scene(self) -> PromptScene:
        """Return a template, or a scene of the corpus, which is mostly cut short."""
        if self._rng.random() < TEMPLATE_SHARE or not self._corpus.scenes:
            return self.template()
        scene = self._rng.choice(self._corpus.scenes)
        return shortened_scene(scene) if self._rng.random() < CUT_SHARE else scene

    def late_scene(self) -> PromptScene:
        """Return a scene whose lettering comes late, mostly after a sentence of another scene.

        Real prompts often describe much before they ask for text. Those of the corpus seldom do.
        """
        if not self._descriptions:
            return self.template()
        scene = shortened_scene(self._rng.choice(self._corpus.scenes), LONG_OPENING)
        if scene.form != FORMS["prose"] or self._rng.random() >= DESCRIBED_SHARE:
            return scene
        return scene._replace(before=f"{self._rng.choice(self._descriptions)} {scene.before}")

    @cached_property
    def _descriptions(self) -> list[str]:
        return [found for scene in self._corpus.scenes for found in DESCRIPTION.findall(scene.after)]

    def quoted_scene(self) -> PromptScene:
        """Return a short English scene with its own lettering in quotes."""
        tried = (self._rng.choice(self._corpus.scenes) for _ in self._corpus.scenes)
        found = next(
            (it for it in tried if it.quoted and it.before.isascii()), PromptScene('Text "', "hi", '"')
        )
        return shortened_scene(found)

    def opened(self, scene: PromptScene) -> PromptScene:
        """Return the scene with its own lettering fixed, and with a gap for more words in its description.

        What fills that gap takes the place of a prompt's `lettering`, as the part that is new.
        """
        text, at = scene.before + scene.lettering + scene.after, self._gap(scene)
        return PromptScene(text[:at], "", f" {text[at:]}", SWEARING)

    def with_aside(self, scene: PromptScene, aside: str) -> Prompt:
        return Prompt.of(self.opened(scene), LabelledText(aside))

    def of_random_words(self, words: Sequence[str], in_scene: float) -> Prompt:
        """Return a prompt that has this share of the words as its scene, and the rest in quotes."""
        rng, cut = self._rng, int(in_scene * len(words))
        scene = (rng.choice(SCENE_CASES)(word) + rng.choice(("", "", "", ",")) for word in words[:cut])
        lettering = (rng.choice(list(CASES.values()))(word) for word in words[cut:])
        return Prompt(f'{" ".join(scene)} says "{" ".join(lettering)}"', new_scene=True)

    def packed(
        self, write: Callable[[], LabelledText], aside: Aside | None = None, unquoted: bool = False
    ) -> Iterator[Prompt]:
        """Yield prompts that each have a scene of their own, and mostly several letterings.

        With `unquoted`, some lose their quotes.
        """
        rng = self._rng
        while True:
            scene, lettering = self.scene(), write()
            if aside and scene.quoted and rng.random() < ASIDE_SHARE:
                at, text = self._gap(scene := scene._replace(lettering="")), scene.before + scene.after
                text = f"{text[:at]}{aside(2)} {text[at:]}"
                cut = len(scene.before) if at > len(scene.before) else len(text) - len(scene.after)
                scene = scene._replace(before=text[:cut], after=text[cut:])
            scene = scene.without_quotes() if unquoted and rng.random() < UNQUOTED_SHARE else scene
            for _ in range(rng.choice(TEXTS) - 1 if scene.before.endswith('"') else 0):
                lettering = lettering.then(rng.choice(SEPARATORS), write())
            if self._words.is_free((prompt := Prompt.of(scene, lettering)).text):
                yield prompt

    def grouped(
        self,
        write: Callable[[], LabelledText],
        frame: Callable[[], tuple[str, str]] | None = None,
        aside: Aside | None = None,
        scenes: Sequence[PromptScene] = (),
    ) -> Iterator[Prompt]:
        """Yield groups of prompts that differ only in their lettering, or in an aside.

        The first groups are for `scenes`, and each begins with its scene's own lettering. In the second
        half of a group, the letterings share one `frame` of other words, which counts as scene.
        """
        for scene in chain(scenes, repeat(None)):
            own = [Prompt.of(scene)] if scene else []
            if scene and aside and scene.quoted:
                own.append(self.with_aside(scene, aside(4)))
            if scene and len(scene.after) > ENDING:
                scene = scene._replace(after=scene.after[:1])
            scene, case = scene or self.template(), self._rng.choice(list(CASES.values()))
            head, _, tail = case("\0".join(frame() if frame else ("", ""))).partition("\0")
            framed = scene._replace(before=scene.before + head, after=tail + scene.after)
            second = (GROUP - len(own)) // 2
            yield from self._free(chain(own, (Prompt.of(scene, write()) for _ in ATTEMPTS)), GROUP - second)
            yield from self._free((Prompt.of(framed, write()) for _ in ATTEMPTS), second)

    def _free(self, prompts: Iterable[Prompt], count: int) -> Iterator[Prompt]:
        return islice((prompt for prompt in prompts if self._words.is_free(prompt.text)), count)

    def _gap(self, scene: PromptScene) -> int:
        """Return the start of a word of the description, where an adjective could stand."""
        text, end = scene.before + scene.lettering + scene.after, len(scene.before + scene.lettering)
        starts = [0, *(at + 1 for at, letter in enumerate(text) if letter == " ")]
        # Not among the last words before the quotes, where it would read as part of the lettering.
        early = [at for at in starts if at < len(scene.before)][:-2]
        at = self._rng.choice([*early, *[at for at in starts if at > end][1:6]] or [0])
        inside = [range(found.start() + 1, found.end()) for found in QUOTED.finditer(text)]
        return 0 if any(at in each for each in inside) else at  # there it would be part of another text


def shortened_scene(scene: PromptScene, opening: int = OPENING) -> PromptScene:
    """Return the scene without the words that are far from its lettering."""
    before, after = scene.before, scene.after
    if len(before) > opening:
        before = before[-opening:].partition(" ")[2] or before[-opening // 3 :]
    if len(after) > ENDING:
        after = after[:ENDING].rpartition(" ")[0] or after[: ENDING // 3]
    return scene._replace(before=before, after=after)
