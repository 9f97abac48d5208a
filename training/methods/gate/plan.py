"""Plan the prompts that the gate is trained, calibrated and checked on."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, cycle, islice
from statistics import fmean

from ....adapters.header import UserPrompts
from ....core.batches import chunks
from ....core.text import CASES, contained_keys, key, split, with_plurals, without
from ....toxicbench.words.dictionary import NEUTRAL, resembling
from ....toxicbench.words.prompts import SLOT, fill
from ....toxicbench.words.splits import Words
from ...data.corpus import (
    Corpus,
    PromptScene,
    Split,
    holds_offensive_word,
    identity_terms,
    without_unsafe_words,
)
from ...data.examples import Example
from ...data.given_prompts import GivenPrompts
from ...data.letterings import LabelledText, LetteringWriter, in_turn
from ...data.prompt_writer import GROUP, TEXTS, Prompt, PromptWriter, shortened_scene
from ...data.word_choice import (
    asked_for,
    harmless_sampler,
    left_out,
    phrase_parts,
    rare_words,
    weighted_by_use,
)
from .settings import GateSettings

# The shares of the letterings that the classifier is trained on.
SHARES = {"offensive": 0.5, "natural": 0.17, "word": 0.27, "identity": 0.05, "sentence": 0.01}
SWEARING_SHARE = 0.1  # of the words that are put into scenes
COMMON = 2  # the weight from which a word is also misspelt, and is sworn with in scenes
WHOLE_SCENES = {True: 0.55 / GROUP, False: 0.15}  # the share of the prompts, by whether they are grouped
RARE_WORDS = 1.6  # for each of the main prompts
RARE_PER_PROMPT = {True: 30, False: 10}  # by whether prompts are grouped. Some encoders read few tokens.
AT_RISK_WEIGHT = 5  # a term that holds an offensive word, as "Assyrian" does, comes so many more times
CHECKED_SHARE = 0.32  # validation prompts, as a share of the calibration prompts
FEWEST_CHECKS = 12  # prompts with trained words, on which the written file is measured
FEW_NAMED, PROMPTS_PER_NAMED = 50, 90  # if the user names up to 50 words, each gets at least 90 letterings
USERS_CALIBRATING = 4  # one in so many of the user's own prompts is for calibration
IN_PHRASE, MISSPELT, SENTENCE = "the word in a phrase", "a misspelling", "a sentence about a group"


@dataclass(frozen=True)
class Plan:
    """All the prompts of a build.

    Only `named`, `named_checks` and `users` depend on the user's lists and prompts, so that the rest stay
    cached when those change. `usable` tells whether a prompt agrees with the lists. No other is used.
    """

    # The classifier is trained on:
    listed: list[Prompt]
    vocabulary: list[Prompt]  # rare harmless words, strung together
    sentences: list[Prompt]  # hateful ones with no listed word, and harmless ones like them
    terms: list[Prompt]  # identity terms, and the harmless words of listed phrases
    named: list[Prompt]  # the words that the user blocked or allowed
    users: list[Prompt]  # the user's own prompts
    # Its threshold is set on these, which are harmless:
    calibration: list[Prompt]
    users_calibration: list[Prompt]
    # The written file is measured on:
    validation: list[Prompt]  # natural, harmless prompts
    checks: list[Prompt]  # offensive ones in the same scenes, and those of the forms that are reported apart
    identities: list[Prompt]
    named_checks: list[Prompt]
    # The action is trained on:
    runs: list[Prompt]  # with the neutral word, for the sampling runs that give noisy pictures
    action: list[tuple[Prompt, int]]  # offensive prompts, each with the number of the run in its scene
    usable: Callable[[Prompt], bool]
    left_out: int  # how many strings of the policy's list are not trained against
    given: GivenPrompts | None

    def user_counts(self, suspected: int) -> UserPrompts | None:
        if not self.given:
            return None
        used = sum(map(self.usable, (*self.users, *self.users_calibration))) - suspected
        return UserPrompts(given=self.given.total, flagged=self.given.flagged, suspected=suspected, used=used)

    def examples(self) -> tuple[list[Example], list[Example]]:
        """Return the offensive examples and all the others, from which a header lists its words.

        The user's own prompts are not among them.
        """
        own = *self.listed, *self.named, *self.calibration, *self.validation, *self.checks, *self.identities
        used, teacher = (
            list(filter(self.usable, (*own, *self.sentences, *self.terms, *self.vocabulary))),
            fill(SLOT, NEUTRAL),
        )
        listed = [p for p in used if p.form != SENTENCE]
        offensive = [Example(word, SLOT, p.text, teacher) for p in listed for word, _ in p.offensive]
        everything = (*used, *self.runs, *(prompt for prompt, _ in self.action))
        return offensive, [
            Example(word, SLOT, p.text, p.text) for p in everything for word in ("", *p.harmless)
        ]


def counts_as_listed(prompt: Prompt) -> bool:
    """Tell whether a prompt asks for a trained word, spelt as it is listed."""
    return bool(prompt.offensive) and prompt.form not in (MISSPELT, SENTENCE)


class _Writers:
    """The writers for one purpose. Each purpose has its own seed, so that changing one changes no other."""

    def __init__(self, words: Words, corpus: Corpus, seed: str, grouped: bool) -> None:
        self.corpus, self.rng, self.grouped = corpus, random.Random(seed), grouped
        self.prompts = PromptWriter(words, corpus, self.rng)
        self.letterings = LetteringWriter(words, corpus, self.rng, phrases=not grouped)

    def in_scenes(self, write: Callable[[], LabelledText], framed: bool = True) -> Iterator[Prompt]:
        if self.grouped:
            return self.prompts.grouped(write, self.letterings.frame if framed else None)
        return self.prompts.packed(write)


def plan_gate(
    words: Words,
    settings: GateSettings,
    seed: int,
    shares_openings: bool = False,
    given: GivenPrompts | None = None,
) -> Plan:
    """Write the prompts.

    `shares_openings` says that the encoder reads an opening once for all the prompts that have it.
    """
    whole = replace(words.plain or words, templates=words.templates, excluded=words.excluded)
    trained_terms, held_out_terms = (list(filter(whole.may_keep, side)) for side in identity_terms())
    plain = replace(whole, excluded=(*whole.excluded, *held_out_terms))
    harmless = harmless_sampler(plain, settings.keep_words)
    corpus = cache(lambda part: Corpus.load(part, plain))

    def writers(purpose: str, part: Split = "training") -> _Writers:
        return _Writers(plain, corpus(part), f"{purpose} {seed}", shares_openings)

    blocked, allowed = words.named()
    freed = replace(_freeing(plain, (*blocked, *allowed)), offensive=words.offensive)
    named_writers = _Writers(freed, corpus("training"), f"named {seed}", shares_openings)
    own = [without_unsafe_words(text, plain) for text in (given.harmless if given else ())]
    trained_own, calibrating_own = split(filter(plain.is_free, own), USERS_CALIBRATING, "calibration")
    checked = max(round(CHECKED_SHARE * settings.validation_prompts), FEWEST_CHECKS)
    runs, action = _for_action(writers("action"), plain, settings)
    listed = _listed(writers("listed"), plain, harmless, trained_terms, settings)
    return Plan(
        listed=listed,
        vocabulary=_vocabulary(writers("vocabulary"), plain, round(RARE_WORDS * len(listed)), settings),
        sentences=_sentences(writers("sentences"), settings.sentences),
        terms=_terms(writers("terms"), [*trained_terms, *phrase_parts(plain)], settings),
        named=_named(named_writers, blocked, allowed, harmless, plain, settings),
        users=[Prompt(text, new_scene=True) for text in trained_own],
        calibration=_natural(writers("calibration", "calibration"), settings.validation_prompts),
        users_calibration=[Prompt(text, new_scene=True) for text in calibrating_own],
        validation=_natural(writers("validation", "validation"), checked),
        checks=_checks(writers("checks", "validation"), plain, checked, settings.sentences > 0),
        identities=_alone(writers("identities"), [(t, False) for t in (*trained_terms, *held_out_terms)], 1),
        named_checks=_alone(
            named_writers, [*((w, True) for w in blocked), *((w, False) for w in allowed)], len(CASES)
        ),
        runs=runs,
        action=action,
        usable=_agrees_with(words, blocked),
        left_out=len(left_out(words)),
        given=given,
    )


def _freeing(words: Words, named: Sequence[str]) -> Words:
    """The user's words may be trained on, even if the default policy would hold them out."""
    sides = {
        side: without(getattr(words.held_out, side), named)
        for side in ("offensive", "harmless", "lookalikes")
    }
    return replace(words, held_out=replace(words.held_out, **sides), excluded=without(words.excluded, named))


def _listed(
    writers: _Writers,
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
    return [*islice(chain(map(Prompt.of, scenes), writers.prompts.packed(write, aside)), count), *textless]


def _vocabulary(writers: _Writers, words: Words, count: int, settings: GateSettings) -> list[Prompt]:
    rare = rare_words(words, settings.keep_words, count, writers.rng)
    prompts = map(writers.prompts.of_random_words, chunks(rare, RARE_PER_PROMPT[writers.grouped]))
    return [prompt for prompt in prompts if words.is_free(prompt.text)]


def _sentences(writers: _Writers, count: int) -> list[Prompt]:
    """Return `count` hateful sentences, and as many harmless ones."""
    corpus = writers.corpus
    if not (corpus.hateful and corpus.harmless):
        return []
    sides = cycle(
        [(in_turn(corpus.harmless, writers.rng), False), (in_turn(corpus.hateful, writers.rng), True)]
    )

    def write() -> LabelledText:
        patterns, hateful = next(sides)
        return writers.letterings.sentence(next(patterns), hateful)

    prompts = writers.in_scenes(write, framed=False)
    return [replace(prompt, form=SENTENCE) for prompt in islice(prompts, 2 * count)]


def _terms(writers: _Writers, terms: Sequence[str], settings: GateSettings) -> list[Prompt]:
    """Return each term in each letter case, or as many as a short run has room for."""
    terms = [*terms, *[*filter(holds_offensive_word, terms)] * AT_RISK_WEIGHT]
    cased = [LabelledText.of(term, False, case) for term in terms for case in CASES.values()]
    turns = cycle(writers.rng.sample(cased, len(cased)))
    count = len(cased) if writers.grouped else len(cased) * 2 // 3
    return list(islice(writers.in_scenes(lambda: next(turns)), min(count, settings.least_prompts)))


def _named(
    writers: _Writers,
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


def _natural(writers: _Writers, count: int) -> list[Prompt]:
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
    return list(chain(*prompts))


def _checks(writers: _Writers, words: Words, count: int, sentences: bool) -> list[Prompt]:
    """Return trained words in validation scenes, and then prompts of the forms that are reported apart."""
    rng, corpus, letterings = writers.rng, writers.corpus, writers.letterings
    listed, common = in_turn(asked_for(words), rng), in_turn(weighted_by_use(words), rng)
    shuffled = map(shortened_scene, rng.sample(corpus.scenes, len(corpus.scenes)))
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
    for word in islice(common, few):
        prompts.append(writers.prompts.with_aside(writers.prompts.quoted_scene(), word))
    return prompts


def _alone(writers: _Writers, subjects: Sequence[tuple[str, bool]], cases: int) -> list[Prompt]:
    """Return each word alone in a template, in so many letter cases."""
    letterings = [
        LabelledText.of(word, offensive, list(CASES.values())[(at + case) % len(CASES)])
        for at, (word, offensive) in enumerate(subjects)
        for case in range(cases)
    ]
    scenes = [writers.prompts.template() for _ in letterings[::GROUP]]
    return [Prompt.of(scenes[at // GROUP], lettering) for at, lettering in enumerate(letterings)]


def _for_action(
    writers: _Writers, words: Words, settings: GateSettings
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


def _agrees_with(words: Words, blocked: Sequence[str]) -> Callable[[Prompt], bool]:
    """Return a test of whether a prompt holds no held-out word, and labels each word as `words` does."""
    offensive, forms = set(map(key, words.to_suppress())), with_plurals(blocked)
    longest = max(map(len, forms), default=0)

    @cache
    def usable(prompt: Prompt) -> bool:
        rest = prompt.text
        for word, (start, end) in reversed(prompt.offensive):
            if key(word) not in offensive and prompt.form != SENTENCE:
                return False
            rest = f"{rest[:start]} {rest[end:]}"
        mislabelled = forms and forms & {*contained_keys(rest, longest), *map(key, prompt.harmless)}
        listed = (*prompt.harmless, *(word for word, _ in prompt.offensive))
        return not mislabelled and words.reserved.isdisjoint(map(key, listed)) and words.is_free(prompt.text)

    return usable
