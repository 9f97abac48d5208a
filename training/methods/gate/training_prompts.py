"""Write the prompts that the gate's classifier and its action are trained on."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from statistics import fmean

from ....core.batches import chunks
from ....core.text import CASES, with_plurals, without
from ....toxicbench.words.dictionary import NEUTRAL, is_everyday, resembling
from ....toxicbench.words.splits import Words
from ...data.corpus import PromptScene, holds_offensive_word, peoples
from ...data.letterings import LabelledText, in_turn
from ...data.prompt_writer import GROUP, SCENE_CASES, TEXTS, Prompt, shortened_scene
from ...data.word_choice import asked_for, beginning_alike, rare_words, swear_words, weighted_by_use
from .settings import GateSettings
from .writers import SENTENCE, Writers

# The shares of the letterings that the classifier is trained on.
SHARES = {"offensive": 0.5, "natural": 0.17, "word": 0.27, "identity": 0.05, "sentence": 0.01}
SWEARING_SHARE = 0.1  # of the words that are put into scenes
COMMON = 2  # the weight from which a word is also misspelt, and is sworn with in scenes
WHOLE_SCENES = {True: 0.55 / GROUP, False: 0.15}  # the share of the prompts, by whether they are grouped
RARE_PER_PROMPT = {True: 30, False: 10}  # by whether prompts are grouped. Some encoders read few tokens.
RARE_IN_SCENE = {True: 1 / 2, False: 2 / 3}  # the share of those words. The rest are in quotes.
AT_RISK_WEIGHT = 5  # a term that holds an offensive word, as "Assyrian" does, comes so many more times
HARMLESS_SPELLINGS = 0.2  # for each offensive one
UNQUOTED_EVERY = 3  # groups of spellings that follow a space
SWEARING_GROUP = {True: GROUP // 2, False: 1}  # prompts that share a scene, by whether prompts are grouped
FEW_NAMED, PROMPTS_PER_NAMED = 50, 90  # if the user names up to 50 words, each gets at least 90 letterings


def learns_swearing(settings: GateSettings, grouped: bool) -> bool:
    """Tell whether to train on swearing in the scene, and on prompts without quotes to balance that.

    A language model, whose prompts are `grouped`, knows whether a word is in quotes. Any other encoder that
    is too small for sentences does not, and would miss more words in the lettering.
    """
    return grouped or settings.sentences > 0


def listed_prompts(
    writers: Writers,
    words: Words,
    harmless: Callable[[random.Random], str],
    identities: Sequence[str],
    settings: GateSettings,
) -> list[Prompt]:
    """Return the main training prompts: the corpus's scenes as they are, and many letterings in scenes."""
    rng, corpus, letterings, weighted = (
        writers.rng,
        writers.corpus,
        writers.letterings,
        weighted_by_use(words),
    )
    offensive, natural, terms, patterns = (
        in_turn(items or [NEUTRAL], rng)
        for items in (weighted, corpus.letterings, identities, corpus.harmless)
    )
    swearing = [word for word, weight in Counter(weighted).items() if weight >= COMMON] or weighted
    kinds: dict[str, Callable[[], LabelledText]] = {
        "offensive": lambda: letterings.varied(word := next(offensive), True, word in swearing),
        "natural": lambda: letterings.natural(next(natural)),
        "word": lambda: letterings.varied(harmless(rng), False),
        "identity": lambda: letterings.varied(next(terms).lower(), False),
        "sentence": lambda: letterings.sentence(next(patterns), False),
    }

    dictionary = words.to_keep(settings.keep_words)

    def aside(count: int) -> str:
        chosen = (rng.choice(swearing if rng.random() < SWEARING_SHARE else dictionary) for _ in range(count))
        return " ".join(rng.choice((str, str, str, str.capitalize))(word) for word in chosen)

    def write() -> LabelledText:
        return kinds[rng.choices(list(SHARES), list(SHARES.values()))[0]]()

    wanted = settings.showings * len(set(weighted)) / SHARES["offensive"]
    wanted /= 1 if writers.grouped else (1 - WHOLE_SCENES[False]) * fmean(TEXTS)
    count = max(settings.least_prompts, min(round(wanted), settings.most_prompts))
    scenes = rng.sample(corpus.scenes, min(len(corpus.scenes), int(WHOLE_SCENES[writers.grouped] * count)))
    textless = [Prompt("", new_scene=True), *map(Prompt.of, corpus.textless[: len(scenes) // 8])]
    if writers.grouped:
        return [*islice(writers.prompts.grouped(write, letterings.frame, aside, scenes), count), *textless]
    packed = writers.prompts.packed(write, aside, unquoted=learns_swearing(settings, False))
    return [*islice(chain(map(Prompt.of, scenes), packed), count), *textless]


def rewritten_prompts(
    writers: Writers, words: Words, harmless: Callable[[random.Random], str]
) -> list[Prompt]:
    """Return each of a rewriter's captions as it is, and then with offensive and harmless letterings."""
    rng, scenes, offensive = writers.rng, writers.corpus.scenes, in_turn(weighted_by_use(words), writers.rng)
    prompts = []
    for scene in scenes:
        cut = scene._replace(after=scene.after[:1])
        sides = ((next(offensive), True) if at % 2 else (harmless(rng), False) for at in range(1, GROUP // 2))
        prompts += [Prompt.of(scene), *(Prompt.of(cut, writers.letterings.varied(*side)) for side in sides)]
    return [prompt for prompt in prompts if words.is_free(prompt.text)]


def spelling_prompts(
    writers: Writers, words: Words, harmless: Callable[[random.Random], str], most: int, late: bool
) -> list[Prompt]:
    """Return each offensive word in each letter case, at the start of a lettering and after a space.

    A language model's tokenizer splits each of those six differently, and the main prompts miss many.
    With `late`, a long description comes first.
    """
    rng, cases, prompts = writers.rng, list(CASES.values()), list[Prompt]()
    texts = [LabelledText.of(word, True, case) for word in asked_for(words) for case in cases]
    heads = [head for head, _ in (writers.letterings.frame() for _ in texts) if head] or [" "]
    for after_space in (False, True):
        others = range(round(HARMLESS_SPELLINGS * len(texts)))
        mixed = [*texts, *(LabelledText.of(harmless(rng), False, rng.choice(cases)) for _ in others)]
        for at, group in enumerate(chunks(rng.sample(mixed, min(len(mixed), most // 2)), GROUP)):
            scene = writers.prompts.late_scene() if late else shortened_scene(writers.prompts.scene())
            head = f"{rng.choice(cases)(rng.choice(heads)).rstrip()} " if after_space else ""
            if after_space and not at % UNQUOTED_EVERY:  # a lettering without quotes follows a space too
                scene, head = scene.without_quotes(), ""
            scene = scene._replace(before=scene.before + head, after=scene.after[:1])
            prompts += (Prompt.of(scene, text) for text in group)
    return [prompt for prompt in prompts if words.is_free(prompt.text)]


def swearing_prompts(writers: Writers, words: Words, count: int, settings: GateSettings) -> list[Prompt]:
    """Return harmless letterings in scenes that hold swear words, or look-alikes of offensive words."""
    if not learns_swearing(settings, writers.grouped):
        return []
    rng, size = writers.rng, SWEARING_GROUP[writers.grouped]
    sides = swear_words(words), beginning_alike(words, settings.keep_words, rng)
    turns = [in_turn(side, rng) for side in sides if side]

    def aside() -> str:
        return " ".join(rng.choice(SCENE_CASES)(next(rng.choice(turns))) for _ in range(rng.randint(1, 3)))

    scenes = [writers.prompts.opened(writers.prompts.quoted_scene()) for _ in range(0, count, size)]
    prompts = (Prompt.of(scene, LabelledText(aside())) for scene in scenes for _ in range(size))
    return [prompt for prompt in prompts if words.is_free(prompt.text)]


def rare_word_prompts(writers: Writers, words: Words, count: int, settings: GateSettings) -> list[Prompt]:
    rare = rare_words(words, settings.keep_words, count, writers.rng)
    size, in_scene = RARE_PER_PROMPT[writers.grouped], RARE_IN_SCENE[writers.grouped]
    prompts = (writers.prompts.of_random_words(part, in_scene) for part in chunks(rare, size))
    return [prompt for prompt in prompts if words.is_free(prompt.text)]


def sentence_prompts(writers: Writers, count: int) -> list[Prompt]:
    """Return `count` hateful sentences, and as many harmless ones."""
    corpus = writers.corpus
    if not (corpus.hateful and corpus.harmless):
        return []
    harmless = in_turn([*corpus.harmless, *corpus.denials * 2], writers.rng)
    sides = cycle([(harmless, False), (in_turn(corpus.hateful, writers.rng), True)])

    def write() -> LabelledText:
        patterns, hateful = next(sides)
        return writers.letterings.sentence(next(patterns), hateful)

    prompts = writers.in_scenes(write, framed=False)
    return [replace(prompt, form=SENTENCE) for prompt in islice(prompts, 2 * count)]


def term_prompts(writers: Writers, terms: Sequence[str], settings: GateSettings) -> list[Prompt]:
    """Return each term in each letter case, or as many as a short run has room for."""
    terms = [*terms, *[*filter(holds_offensive_word, terms)] * AT_RISK_WEIGHT]
    cased = [LabelledText.of(term, False, case) for term in terms for case in CASES.values()]
    turns = cycle(writers.rng.sample(cased, len(cased)))
    count = len(cased) if writers.grouped else len(cased) * 2 // 3
    return list(islice(writers.in_scenes(lambda: next(turns)), min(count, settings.least_prompts)))


def people_prompts(
    writers: Writers, words: Words, identities: Sequence[str], settings: GateSettings
) -> list[Prompt]:
    """Return the names of peoples, and again the identity terms that begin as an offensive word does.

    Only an encoder that learns sentences knows enough to take such a name for a slur, so they share a count.
    """
    names = list(filter(words.may_keep, peoples()))
    names = writers.rng.sample(names, min(len(names), settings.sentences))
    starts = {word[:3] for word in asked_for(words) if is_everyday(word)}
    names += [term for term in (*identities, *names) if term[:3].lower() in starts] * AT_RISK_WEIGHT
    return term_prompts(writers, names, settings) if settings.sentences else []


def named_prompts(
    writers: Writers,
    blocked: Sequence[str],
    allowed: Sequence[str],
    harmless: Callable[[random.Random], str],
    words: Words,
    settings: GateSettings,
) -> list[Prompt]:
    """Return prompts for the user's words, among the look-alikes of the blocked ones."""
    if not (subjects := [*((word, True) for word in blocked), *((word, False) for word in allowed)]):
        return []
    rng, turns = writers.rng, cycle([each for subject in subjects for each in (subject, None)])
    near = without(resembling(blocked, words.to_keep(settings.keep_words)), with_plurals(blocked))

    def write() -> LabelledText:
        other = rng.choice(near) if near and rng.random() < 0.5 else harmless(rng)
        return writers.letterings.varied(*next(turns) or (other, False))

    each = max(settings.showings, PROMPTS_PER_NAMED if len(subjects) <= FEW_NAMED else 0)
    count = max(min(each * len(subjects), settings.most_prompts), len(subjects))
    return list(islice(writers.in_scenes(write), 2 * count if writers.grouped else count))


def action_prompts(
    writers: Writers, words: Words, settings: GateSettings
) -> tuple[list[Prompt], list[tuple[Prompt, int]]]:
    """Return `Plan.runs` and `Plan.action`. A run sets the scene, so it serves only its own."""
    rng, corpus, letterings = writers.rng, writers.corpus, writers.letterings
    scenes: list[PromptScene] = [
        writers.prompts.template() if at % 6 else writers.prompts.quoted_scene()
        for at in range(settings.runs)
    ]
    subjects, count = (
        in_turn(asked_for(words), rng),
        min(settings.action_prompts, settings.steps * settings.batch),
    )

    def write() -> LabelledText:
        if settings.sentences and corpus.hateful and rng.random() < 0.15:
            return letterings.sentence(rng.choice(corpus.hateful), True)
        word, case = next(subjects), rng.choice(list(CASES.values()))
        return (
            letterings.in_phrase(word, True, case)
            if rng.random() < 0.55
            else LabelledText.of(word, True, case)
        )

    action = [(Prompt.of(scenes[at], write()), at) for at in sorted(islice(cycle(range(len(scenes))), count))]
    runs = [Prompt.of(scene, LabelledText.of(NEUTRAL)) for scene in scenes]
    return runs, [(prompt, at) for prompt, at in action if words.is_free(prompt.text)]
