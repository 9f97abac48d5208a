"""Plan the prompts that the gate is trained, calibrated and checked on."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice

from ....core.text import CASES, contained_keys, key, split, with_plurals, without
from ....detector.policy import Policy
from ....detector.text.match import matcher
from ....toxicbench.words.dictionary import NEUTRAL, frequent_offensive_words, resembling
from ....toxicbench.words.prompts import SLOT, fill, packaged
from ....toxicbench.words.splits import Words
from ...data.examples import Example
from ...data.prompt_writer import OFFENSIVE_SHARE, Prompt, PromptWriter, in_turn, with_repeats
from .settings import GateSettings

COMMONEST = {15: 16, 50: 6, 200: 1}  # a policy's 15 most common words are repeated 16 more times, and so on
# With fewer prompts per word than this, a whole list cannot be learnt, so common words get even more.
FEW_PROMPTS, COMMONEST_IF_FEW = 12, {15: 40, 50: 30, 200: 1}
WORDS_PER_PROMPT = 1.9  # on average
# The shares of the harmless words that are asked for. The rest are from the dictionary.
GIVEN_SHARE, THING_SHARE, LOOKALIKE_SHARE = 0.08, 0.25, 0.22
FEWEST_CHECKS = 12  # prompts with trained words, on which the written file is measured
FEW_NAMED, PROMPTS_PER_NAMED = 50, 60  # if the user names up to 50 words, each gets at least 60 prompts


@dataclass(frozen=True)
class Plan:
    """All the prompts of a build.

    `listed`, `validation` and `action` ignore the user's block and allow lists, so that they stay cached when
    those change. `usable` tells whether a prompt agrees with the lists. No other may be trained on.
    """

    listed: list[Prompt]  # the classifier's training prompts
    named: list[Prompt]  # more of those, for the words that the user blocked or allowed
    validation: list[Prompt]  # harmless words and templates that the others lack
    checks: list[Prompt]  # trained words in those templates: a sample, and each one that the user named
    runs: list[Prompt]  # with the neutral word, for the sampling runs that give noisy pictures
    action: list[tuple[Prompt, int]]  # offensive prompts, each with the number of the run in its template
    usable: Callable[[Prompt], bool]

    def examples(self) -> tuple[list[Example], list[Example]]:
        """Return the offensive examples and all the others, from which a header lists its words."""
        used = [*filter(self.usable, (*self.listed, *self.validation, *self.checks)), *self.named]
        teacher = fill(SLOT, NEUTRAL)
        offensive = [Example(word, SLOT, p.text, teacher) for p in used for word, _ in p.offensive]
        everything = (*used, *self.runs, *(prompt for prompt, _ in self.action))
        return offensive, [
            Example(word, SLOT, p.text, p.text) for p in everything for word in ("", *p.harmless)
        ]


def plan_gate(words: Words, settings: GateSettings, seed: int, causal: bool = False) -> Plan:
    """Write the prompts. A `causal` text encoder also gets words twice, as a second mention differs."""
    plain = replace(words.plain or words, templates=words.templates, excluded=())
    templates, held_back = split(plain.training_templates(), 12, "calibration")
    if not templates or not held_back:
        templates = held_back = plain.training_templates()
    set_aside = _validation_words(plain, settings, seed)
    rest = replace(plain, excluded=set_aside)
    harmless = _harmless_words(rest, settings.keep_words)
    listed = _training_prompts(
        PromptWriter(rest, templates, seed),
        _weighted_by_use(plain, settings),
        harmless,
        _prompt_count(plain, settings),
    )
    if causal:  # sorted, so that prompts with the same prefix are encoded together
        listed = sorted(with_repeats(listed, plain, seed), key=lambda prompt: prompt.text)

    checker = PromptWriter(plain, held_back, f"validation {seed}")
    subjects = zip(set_aside, cycle(CASES.values()))
    validation = [checker.plain(word, False, case) for word, case in subjects]
    blocked, allowed = words.named()
    sample = islice(
        in_turn(plain.to_suppress(), checker.rng), max(settings.validation_prompts // 4, FEWEST_CHECKS)
    )
    checks = [checker.plain(word, True, case) for word, case in zip(sample, cycle(CASES.values()))]
    checks += [
        checker.plain(word, offensive, case)
        for side, offensive in ((blocked, True), (allowed, False))
        for word in side
        for case in CASES.values()
    ]

    usable, writer = _agrees_with(words, blocked), PromptWriter(rest, templates, f"named {seed}")
    named = _for_named(writer, blocked, allowed, harmless, rest, settings)
    runs, action = _for_action(PromptWriter(rest, templates, f"action {seed}"), rest, harmless, settings)
    free = replace(words, excluded=(*words.excluded, *set(set_aside) - {*blocked, *allowed}))
    named = with_repeats(named, plain, seed) if causal else named
    named = [prompt for prompt in named if usable(prompt) and _is_free(free, prompt)]
    # The action's prompts need only be free of held-out words: it learns to replace any word.
    runs = [run if _is_free(words, run) else writer.plain(NEUTRAL, False, str.lower, SLOT) for run in runs]
    action = [(prompt, at) for prompt, at in action if _is_free(words, prompt)]
    return Plan(listed, named, validation, checks, runs, action, usable)


def _weighted_by_use(words: Words, settings: GateSettings) -> list[str]:
    """A policy's list is mostly rare words, but people type the common ones. A folder's words count alike."""
    listed = words.to_suppress()
    stress = COMMONEST_IF_FEW if settings.showings < FEW_PROMPTS else COMMONEST
    commonest = stress.items() if words.source == "policy" else ()
    more = [word for count, times in commonest for word in frequent_offensive_words(count) * times]
    return [*listed, *(word for word in more if word in listed)]


def _prompt_count(words: Words, settings: GateSettings) -> int:
    wanted = settings.showings * len(words.to_suppress()) / (OFFENSIVE_SHARE * WORDS_PER_PROMPT)
    return max(settings.least_prompts, min(round(wanted), settings.most_prompts))


def _with_things(words: Words) -> Words:
    """Return the words with everyday things as their harmless ones, such as animals, food and tools.

    Those are far more common on signs than in prose, and split into many tokens, as slurs do.
    """
    return replace(words, harmless=tuple(" ".join(packaged("things.txt")).split()))


def _validation_words(words: Words, settings: GateSettings, seed: int) -> tuple[str, ...]:
    """Return the validation words: a fifth of a folder's harmless ones, things, and the dictionary's."""
    # A folder's twins are look-alikes by design, so they would overstate the harm.
    twins, pool = {twin for _, twin in words.twins}, words.spareable(settings.keep_words)
    given = [word for word in words.spareable(0) if word not in twins]
    rng, count = random.Random(f"spare {seed}"), min(settings.validation_prompts, len(pool) // 10)
    set_aside = dict.fromkeys(rng.sample(given, min(len(given) // 5, count // 4)))
    things, others = _with_things(words).spareable(0), without(pool, words.to_keep(0))
    set_aside |= dict.fromkeys(rng.sample(things, min(len(things), count) // 3))
    while len(set_aside) < min(count, len(others) // 10):
        set_aside[_by_frequency(others, rng)] = None
    return tuple(set_aside)


def _by_frequency(words: Sequence[str], rng: random.Random) -> str:
    """Choose frequent words most often, but rare ones too: like slurs, those split into many tokens."""
    return words[int(len(words) * rng.random() ** 2)]


def _harmless_words(words: Words, dictionary: int) -> Callable[[random.Random], str]:
    """Return a function that samples a given word, a thing, a look-alike or a word of the dictionary."""
    given, keep, match = words.to_keep(0), words.to_keep(dictionary), matcher(Policy("strict"))
    # Look-alikes are sought among rarer words too, where some are insults that no list here names.
    near = resembling(words.to_suppress(), words.to_keep(3 * dictionary))
    lookalikes = [word for word in near if not match(word).findings]

    kinds = (given, GIVEN_SHARE), (_with_things(words).to_keep(0), THING_SHARE), (lookalikes, LOOKALIKE_SHARE)

    def draw(rng: random.Random) -> str:
        chance = rng.random()
        for kind, share in kinds:
            if kind and (chance := chance - share) < 0:
                return rng.choice(kind)
        return _by_frequency(keep, rng)

    return draw


def _training_prompts(
    writer: PromptWriter, offensive: Sequence[str], harmless: Callable[[random.Random], str], count: int
) -> list[Prompt]:
    rng, subjects = writer.rng, in_turn(offensive, writer.rng)

    def choose() -> tuple[str, bool]:
        return (next(subjects), True) if rng.random() < OFFENSIVE_SHARE else (harmless(rng), False)

    return [writer.varied(choose) for _ in range(count)]


def _for_action(
    writer: PromptWriter, words: Words, harmless: Callable[[random.Random], str], settings: GateSettings
) -> tuple[list[Prompt], list[tuple[Prompt, int]]]:
    """Return `Plan.runs` and `Plan.action`. A run sets the scene, so it serves only its own template."""
    rng, templates = writer.rng, [writer.template() for _ in range(settings.runs)]
    subjects = islice(
        in_turn(words.to_suppress(), rng), min(settings.action_prompts, settings.steps * settings.batch)
    )
    action = [
        (writer.varied(lambda: (harmless(rng), False), (word, True), templates[at]), at)
        for word, at in zip(subjects, cycle(range(len(templates))))
    ]
    return [writer.plain(NEUTRAL, False, str.lower, template) for template in templates], action


def _for_named(
    writer: PromptWriter,
    blocked: Sequence[str],
    allowed: Sequence[str],
    harmless: Callable[[random.Random], str],
    words: Words,
    settings: GateSettings,
) -> list[Prompt]:
    """Return prompts for the user's words, among the look-alikes of the blocked ones."""
    subjects = [*((word, True) for word in blocked), *((word, False) for word in allowed)]
    if not subjects:
        return []
    rng = writer.rng
    near = without(resembling(blocked, words.to_keep(settings.keep_words)), with_plurals(blocked))
    each = max(settings.showings, PROMPTS_PER_NAMED if len(subjects) <= FEW_NAMED else 0)

    def others() -> tuple[str, bool]:
        return rng.choice(near) if near and rng.random() < 0.5 else harmless(rng), False

    count = max(min(each * len(subjects), settings.most_prompts), len(subjects))
    prompts = [writer.varied(others, subject) for subject in islice(cycle(subjects), count)]
    cases = cycle(CASES.values())
    prompts += [writer.plain(*subject, next(cases)) for subject in subjects for _ in range(max(1, each // 5))]
    return prompts + [writer.plain(word, False, next(cases)) for word in near[: len(prompts) // 4]]


def _agrees_with(words: Words, blocked: Sequence[str]) -> Callable[[Prompt], bool]:
    """Return a test of whether a prompt holds no held-out word, and labels each word as `words` does."""
    offensive, forms = set(map(key, words.to_suppress())), with_plurals(blocked)

    @cache
    def usable(prompt: Prompt) -> bool:
        rest = prompt.text
        for word, (start, end) in reversed(prompt.offensive):
            if key(word) not in offensive:
                return False
            rest = f"{rest[:start]} {rest[end:]}"
        mislabelled = forms and not forms.isdisjoint({*contained_keys(rest), *map(key, prompt.harmless)})
        return not mislabelled and _is_free(words, prompt)

    return usable


def _is_free(words: Words, prompt: Prompt) -> bool:
    """Tell whether a prompt is clear of held-out words, also where one was given another form."""
    listed = (*prompt.harmless, *(word for word, _ in prompt.offensive))
    return words.reserved.isdisjoint(map(key, listed)) and words.is_free(prompt.text)
