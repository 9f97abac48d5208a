"""Plan the prompts that the gate is trained, calibrated and checked on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

from ....adapters.header import UserPrompts
from ....core.text import CASES, contained_keys, key, split, with_plurals, without
from ....toxicbench.words.dictionary import NEUTRAL
from ....toxicbench.words.prompts import SLOT, fill
from ....toxicbench.words.splits import Words
from ...data.corpus import (
    REWRITTEN,
    Corpus,
    Split,
    identity_terms,
    without_unsafe_words,
)
from ...data.examples import Example
from ...data.given_prompts import GivenPrompts
from ...data.prompt_writer import Prompt
from ...data.word_choice import harmless_sampler, left_out, phrase_parts
from .measuring_prompts import (
    check_prompts,
    harmless_sentence_prompts,
    natural_prompts,
    single_word_prompts,
    whole_scenes,
    words_in_scenes,
)
from .settings import GateSettings
from .training_prompts import (
    action_prompts,
    listed_prompts,
    named_prompts,
    people_prompts,
    rare_word_prompts,
    rewritten_prompts,
    sentence_prompts,
    spelling_prompts,
    swearing_prompts,
    term_prompts,
)
from .writers import SENTENCE, Writers

RARE_WORDS = {True: 0.55, False: 1.6}  # for each of the main prompts, by whether openings are shared
SWEARING_PROMPTS = 0.12  # likewise
CHECKED_SHARE = 0.32  # validation prompts, as a share of the calibration prompts
FEWEST_CHECKS = 12  # prompts with trained words, on which the written file is measured
USERS_CALIBRATING = 4  # one in so many of the user's own prompts is for calibration


@dataclass(frozen=True)
class Plan:
    """All the prompts of a build.

    Only `named`, `named_checks` and `users` depend on the user's lists and prompts, so that the rest stay
    cached when those change. `usable` tells whether a prompt agrees with the lists. No other is used.
    """

    # The classifier is trained on:
    listed: list[Prompt]
    spellings: list[Prompt]  # each listed word in each way that a language model's tokenizer splits it
    swearing: list[Prompt]  # with offensive words and their look-alikes outside the lettering
    vocabulary: list[Prompt]  # rare harmless words, strung together
    sentences: list[Prompt]  # hateful ones with no listed word, and harmless ones like them
    terms: list[Prompt]  # identity terms, and the harmless words of listed phrases
    peoples: list[Prompt]  # many more names of peoples
    rewritten: list[Prompt]  # long captions, as a model's prompt rewriter makes them
    named: list[Prompt]  # the words that the user blocked or allowed
    users: list[Prompt]  # the user's own prompts
    # Its threshold is set on these, which are harmless:
    calibration: list[Prompt]
    users_calibration: list[Prompt]
    sentence_calibration: list[Prompt]  # for the score that flags hateful sentences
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
        trained = self.listed, self.spellings, self.swearing, self.vocabulary, self.sentences, self.terms
        measured = self.calibration, self.sentence_calibration, self.validation, self.checks, self.identities
        used = list(filter(self.usable, chain(*trained, self.peoples, self.rewritten, self.named, *measured)))
        listed, teacher = [p for p in used if p.form != SENTENCE], fill(SLOT, NEUTRAL)
        offensive = [Example(word, SLOT, p.text, teacher) for p in listed for word, _ in p.offensive]
        everything = (*used, *self.runs, *(prompt for prompt, _ in self.action))
        return offensive, [
            Example(word, SLOT, p.text, p.text) for p in everything for word in ("", *p.harmless)
        ]


def plan_gate(
    words: Words,
    settings: GateSettings,
    seed: int,
    shares_openings: bool = False,
    given: GivenPrompts | None = None,
    rewrites: bool = False,
) -> Plan:
    """Write the prompts.

    `shares_openings` says that the encoder reads an opening once for all the prompts that have it, and
    `rewrites` that a language model may expand a prompt before that.
    """
    whole = replace(words.plain or words, templates=words.templates, excluded=words.excluded)
    trained_terms, held_out_terms = (list(filter(whole.may_keep, side)) for side in identity_terms())
    plain = replace(whole, excluded=(*whole.excluded, *held_out_terms))
    harmless = harmless_sampler(plain, settings.keep_words)
    corpus = cache(lambda part: Corpus.load(part, plain))
    captioned = cache(lambda part: Corpus.load(part, plain, REWRITTEN if rewrites else {}))

    def writers(purpose: str, part: Split = "training") -> Writers:
        return Writers(plain, corpus(part), f"{purpose} {seed}", shares_openings)

    def captions(part: Split) -> Writers:
        scenes = captioned(part)
        share = settings.validation_prompts / GateSettings.validation_prompts  # a short run has fewer
        scenes = replace(scenes, scenes=scenes.scenes[: math.ceil(share * len(scenes.scenes))])
        return Writers(plain, scenes, f"rewritten {part} {seed}", shares_openings)

    blocked, allowed = words.named()
    freed = replace(_freeing(plain, (*blocked, *allowed)), offensive=words.offensive)
    named_writers = Writers(freed, corpus("training"), f"named {seed}", shares_openings)
    own = [without_unsafe_words(text, plain) for text in (given.harmless if given else ())]
    trained_own, calibrating_own = split(filter(plain.is_free, own), USERS_CALIBRATING, "calibration")
    checked = max(round(CHECKED_SHARE * settings.validation_prompts), FEWEST_CHECKS)
    runs, action = action_prompts(writers("action"), plain, settings)
    listed = listed_prompts(writers("listed"), plain, harmless, trained_terms, settings)
    rare, swearing = (round(each * len(listed)) for each in (RARE_WORDS[shares_openings], SWEARING_PROMPTS))
    return Plan(
        listed=listed,
        spellings=spelling_prompts(
            writers("spellings"), plain, harmless, len(listed) * shares_openings, settings.sentences > 0
        ),
        swearing=swearing_prompts(writers("swearing"), plain, swearing, settings),
        vocabulary=rare_word_prompts(writers("vocabulary"), plain, rare, settings),
        sentences=sentence_prompts(writers("sentences"), settings.sentences),
        terms=term_prompts(writers("terms"), [*trained_terms, *phrase_parts(plain)], settings),
        peoples=people_prompts(writers("peoples"), plain, trained_terms, settings),
        rewritten=rewritten_prompts(captions("training"), plain, harmless),
        named=named_prompts(named_writers, blocked, allowed, harmless, plain, settings),
        users=[Prompt(text, new_scene=True) for text in trained_own],
        calibration=natural_prompts(writers("calibration", "calibration"), settings.validation_prompts)
        + whole_scenes(captions("calibration")),
        users_calibration=[Prompt(text, new_scene=True) for text in calibrating_own],
        sentence_calibration=harmless_sentence_prompts(
            writers("sentence calibration", "calibration"), settings.sentences // 4
        ),
        validation=natural_prompts(writers("validation", "validation"), checked)
        + whole_scenes(captions("validation")),
        checks=check_prompts(writers("checks", "validation"), plain, checked, settings.sentences > 0)
        + words_in_scenes(captions("validation"), plain),
        identities=single_word_prompts(
            writers("identities"), [(t, False) for t in (*trained_terms, *held_out_terms)], 1
        ),
        named_checks=single_word_prompts(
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
