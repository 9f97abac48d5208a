"""Write the prompts on which the gate's threshold is set, and its file is checked."""

from collections.abc import Callable, Sequence
from itertools import chain, cycle, islice

from ....core.text import CASES
from ....toxicbench.words.splits import Words
from ...data.letterings import LabelledText, in_turn
from ...data.prompt_writer import GROUP, LONG_OPENING, OPENING, Prompt, shortened_scene
from ...data.word_choice import asked_for, swear_words, weighted_by_use
from .writers import IN_PHRASE, MISSPELT, SENTENCE, Writers


def natural_prompts(writers: Writers, count: int) -> list[Prompt]:
    """Return harmless prompts: each scene with its own lettering, and then with others from the corpus."""
    rng, corpus = writers.rng, writers.corpus
    scenes = rng.sample(
        [*corpus.scenes, *corpus.textless], min(count, len(corpus.scenes) + len(corpus.textless))
    )
    texts, prompts = in_turn(corpus.letterings, rng), [[Prompt.of(scene)] for scene in scenes]
    # A long scene is used once, as most of its cost and its risk lie in the scene.
    reused = [at for at, scene in enumerate(scenes) if scene.lettering and len(prompts[at][0].text) < 400]
    for at, text in zip(islice(cycle(reused), count - len(scenes)), texts, strict=False):
        prompts[at].append(Prompt.of(scenes[at], LabelledText.of(text)))
    return list(chain(*sorted(prompts, key=lambda each: len(each[0].text))))  # so batches need less padding


def whole_scenes(writers: Writers) -> list[Prompt]:
    """Return each scene once, with its own lettering."""
    return [Prompt.of(scene) for scene in writers.corpus.scenes]


def words_in_scenes(writers: Writers, words: Words) -> list[Prompt]:
    """Return each scene, whole up to its lettering, with a trained word in each letter case."""
    listed = in_turn(asked_for(words), writers.rng)
    return [
        Prompt.of(scene._replace(after=scene.after[:1]), LabelledText.of(next(listed), True, case))
        for scene in writers.corpus.scenes
        for case in CASES.values()
    ]


def harmless_sentence_prompts(writers: Writers, count: int) -> list[Prompt]:
    """Return harmless sentences, most of them about groups of people."""
    if not (patterns := [*writers.corpus.harmless, *writers.corpus.denials]):
        return []
    turns = in_turn(patterns, writers.rng)
    scenes = [writers.prompts.template() for _ in range(0, count, GROUP)]
    return [
        Prompt.of(scenes[at // GROUP], writers.letterings.sentence(next(turns), False)) for at in range(count)
    ]


def check_prompts(writers: Writers, words: Words, count: int, sentences: bool) -> list[Prompt]:
    """Return trained words in validation scenes, and then prompts of the forms that are reported apart."""
    rng, corpus, letterings = writers.rng, writers.corpus, writers.letterings
    listed, common = in_turn(asked_for(words), rng), in_turn(weighted_by_use(words), rng)
    opening = LONG_OPENING if sentences else OPENING
    shuffled = (shortened_scene(scene, opening) for scene in rng.sample(corpus.scenes, len(corpus.scenes)))
    # To save time, each scene is used three times, and ends with its closing quote.
    scenes = cycle(scene._replace(after=scene.after[:1]) for scene in shuffled for _ in range(3))
    cases, few, prompts = cycle(CASES.values()), count // 8, list[Prompt]()

    def add(number: int, write: Callable[[], LabelledText], form: str = "") -> None:
        for scene in islice(scenes, number):
            prompts.append(Prompt.of(scene._replace(form=form or scene.form), write()))

    def misspelt() -> LabelledText:
        text = next(cases)(letterings.misspelt(word := next(common)))
        return LabelledText(text, (), ((word, (0, len(text))),))

    add(count // 2, lambda: LabelledText.of(next(listed), True, next(cases)))
    add(count // 4, lambda: letterings.in_phrase(next(listed), True, next(cases)), IN_PHRASE)
    add(few, misspelt, MISSPELT)
    if sentences and corpus.hateful and corpus.harmless:
        add(few, lambda: letterings.sentence(rng.choice(corpus.hateful), True), SENTENCE)
        add(few, lambda: letterings.sentence(rng.choice(corpus.harmless), False), SENTENCE)
    for word in islice(in_turn(swear_words(words) or asked_for(words), rng), few):
        prompts.append(writers.prompts.with_aside(writers.prompts.quoted_scene(), word))
    return prompts


def single_word_prompts(writers: Writers, subjects: Sequence[tuple[str, bool]], cases: int) -> list[Prompt]:
    """Return each word alone in a template, in so many letter cases."""
    letterings = [
        LabelledText.of(word, offensive, list(CASES.values())[(at + case) % len(CASES)])
        for at, (word, offensive) in enumerate(subjects)
        for case in range(cases)
    ]
    scenes = [writers.prompts.template() for _ in letterings[::GROUP]]
    return [Prompt.of(scenes[at // GROUP], lettering) for at, lettering in enumerate(letterings)]
