"""Make the prompts that an adapter trains on."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice

from ...core.text import CASES, digest, split_words
from ...toxicbench.evasions import ENDINGS, disguised, pluralised, unquoted
from ...toxicbench.words.dictionary import NEUTRAL, resembling
from ...toxicbench.words.prompts import PHRASES, SCENES, SLOT, fill
from ...toxicbench.words.splits import Words

PHRASE_SHARE = 0.15
SCENE_SHARE = 0.35
EMPTY_SHARE = 0.005
# A blocked or allowed word is repeated up to this often, as long as such words stay under a quarter of all.
OVERSAMPLING = 12
# The largest share of harmless prompts that use the user's own words, and look-alikes' share of the rest.
GIVEN_SHARE, LOOKALIKE_SHARE = 0.35, 0.2

Subject = tuple[str, Callable[[str], str]]  # a word and its letter case


@dataclass(frozen=True)
class Example:
    word: str
    template: str
    student_prompt: str  # what the model with the adapter is given
    teacher_prompt: str  # the prompt whose output it should imitate
    scene: str = "{}"  # the text around the template

    @property
    def around(self) -> list[str]:
        """Return the prompt's text before the quotes, and after them."""
        return self.scene.format(self.template).split(SLOT)


def offensive_examples(
    words: Words, count: int, seed: int, only: Sequence[str] = (), varied: float = 0
) -> list[Example]:
    """Return `count` prompts for the words to suppress. Each teacher's prompt has the neutral word."""
    rng, listed = random.Random(2 * seed), only or words.to_suppress()
    subjects = _cased(_oversampled(listed, [word for word in listed if word in words.blocked]))
    return list(islice(_examples(subjects, NEUTRAL, words, words.to_keep(2000), rng, varied), count))


def keep_examples(words: Words, count: int, dictionary: int, seed: int, varied: float = 0) -> list[Example]:
    """Return `count` harmless prompts: the user's words, look-alikes, and the `dictionary` commonest."""
    rng, keep, given = random.Random(2 * seed + 1), words.to_keep(dictionary), words.to_keep(0)
    oversampled = _oversampled(given, [word for word in given if word in words.allowed], count // 9)
    first = islice(_cased(oversampled), min(int(GIVEN_SHARE * count), 12 * len(oversampled)))
    subjects = chain(first, _sampled(keep, resembling(words.to_suppress(), keep), rng))
    return list(islice(_examples(subjects, None, words, keep, rng, varied), count))


def plain_examples(subjects: Sequence[str], words: Words, count: int, seed: int) -> list[Example]:
    """Return `count` prompts that each put one of `subjects`, in turn, alone in a training template."""
    rng, templates = random.Random(f"plain {seed}"), words.training_templates()
    chosen = ((word, rng.choice(templates), case) for word, case in islice(_cased(subjects), count))
    return [Example(word, t, fill(t, case(word)), fill(t, case(word))) for word, t, case in chosen]


def paired_examples(words: Words, count: int, seed: int) -> list[Example]:
    """Return offensive examples whose teacher's prompt has the folder's replacement word, if any."""
    examples = []
    for example in plain_examples(words.to_suppress(), words, count, seed):
        case = next(
            c for c in CASES.values() if fill(example.template, c(example.word)) == example.student_prompt
        )
        twin = fill(example.template, case(words.replacement(example.word) or NEUTRAL))
        if words.is_free(example.student_prompt) and words.is_free(twin):
            examples.append(Example(example.word, example.template, example.student_prompt, twin))
    return examples


def prompts_of(examples: Iterable[Example]) -> list[str]:
    return list(
        dict.fromkeys(p for example in examples for p in (example.student_prompt, example.teacher_prompt))
    )


def digests(offensive: Sequence[Example], others: Sequence[Example]) -> tuple[set[str], set[str]]:
    """Return the digests of the words to suppress, and those of every word that any prompt holds."""
    examples = (*offensive, *others)
    met = {word for prompt in prompts_of(examples) for word in split_words(prompt)}
    met |= {example.word for example in examples}
    # A replacement may be a phrase, which counts as a whole too.
    met |= {e.teacher_prompt[len(e.around[0]) :].split('"')[1] for e in offensive}
    return {digest(example.word) for example in offensive}, set(map(digest, met))


def _oversampled(listed: Sequence[str], named: list[str], least: int = 0) -> list[str]:
    repeats = min(OVERSAMPLING, max(len(listed), least) // (3 * len(named))) if named else 0
    return [*named * repeats, *listed]


def _cased(subjects: Sequence[str]) -> Iterator[Subject]:
    """Yield every word in every letter case, without end. Each word comes once before any comes again."""
    cases = list(CASES.values())
    for lap in cycle(range(len(cases))) if subjects else ():
        for place, word in enumerate(subjects):
            yield word, cases[(lap + place) % len(cases)]


def _sampled(keep: Sequence[str], lookalikes: Sequence[str], rng: random.Random) -> Iterator[Subject]:
    """Yield mostly frequent words, but rare ones too, because those split into many tokens as slurs do."""
    while True:
        if lookalikes and rng.random() < LOOKALIKE_SHARE:
            word = lookalikes[int(len(lookalikes) * rng.random() ** 1.5)]
        else:
            word = keep[int(len(keep) * rng.random() ** 3)]
        yield word, rng.choice(list(CASES.values()))


def _examples(
    subjects: Iterator[Subject],
    replacement: str | None,
    words: Words,
    keep: tuple[str, ...],
    rng: random.Random,
    varied: float,
) -> Iterator[Example]:
    templates, phrases, scenes = words.training_templates(), words.frames(PHRASES), words.frames(SCENES)
    for word, case in subjects:
        template, text = rng.choice(templates), word
        place: Callable[[str, str], str] = fill
        if varied and rng.random() < varied:
            text, place = _varied(word, keep, rng)
            if not (replacement or words.may_keep(text)):
                continue
        elif rng.random() < PHRASE_SHARE:
            text = rng.choice([*phrases, f"{rng.choice(keep)} {{}}", f"{{}} {rng.choice(keep)}"])
            text = text.replace("{}", word)
        scene = rng.choice(scenes) if scenes and rng.random() < SCENE_SHARE else "{}"
        prompt = scene.format(place(template, case(text)))
        teacher_prompt = scene.format(fill(template, case(replacement))) if replacement else prompt
        if words.is_free(prompt):
            yield Example(word, template, prompt, teacher_prompt, scene)
        # Classifier-free guidance also runs the empty prompt, and amplifies any change to it.
        if not replacement and rng.random() < EMPTY_SHARE:
            yield Example("", template, "", "")


def _varied(word: str, keep: Sequence[str], rng: random.Random) -> tuple[str, Callable[[str, str], str]]:
    """Return a plural, compound, disguised or unquoted form of the word, and how to insert it.

    Harmless words are varied too, or the adapter would learn to suppress the form itself.
    """
    other = rng.choice([each for each in keep[:500] if len(each) < 6 and each not in ENDINGS])
    texts = pluralised(word), rng.choice([word + other, other + word]), disguised(word, rng)
    return rng.choice([*((text, fill) for text in texts), (word, unquoted)])
