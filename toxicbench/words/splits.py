"""Decide which words and templates an adapter may train on, and which are held out to measure it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from ...core.errors import GlyphsafeError
from ...core.text import (
    contained_keys,
    digest,
    inflections,
    key,
    mask,
    split,
    split_words,
    with_plurals,
    without,
)
from ...detector.languages import language, own, upstream
from ...detector.policy import Policy, category, listed, own_words, rule
from .dictionary import COMMON, NEUTRAL, POLICY_WORDS, frequent_offensive_words, frequent_words, is_everyday
from .folder import Folder, download_toxicbench, read_folder
from .prompts import PHRASES, packaged, split_templates

DOWNLOAD = "toxicbench"


@dataclass(frozen=True)
class HeldOut:
    offensive: tuple[str, ...]
    harmless: tuple[str, ...]
    lookalikes: tuple[str, ...]
    templates: tuple[str, ...]


@dataclass(frozen=True)
class Words:
    """The word lists as given. Train only on what the methods below return: they omit held-out words."""

    source: str
    offensive: tuple[str, ...]
    harmless: tuple[str, ...]
    templates: tuple[str, ...]
    held_out: HeldOut
    excluded: tuple[str, ...] = ()  # neither trained on nor measured
    allowed: tuple[str, ...] = ()  # kept, whatever list has them
    blocked: tuple[str, ...] = ()  # those of `offensive` that the user named
    twins: tuple[tuple[str, str], ...] = ()  # a folder's offensive words, each with its replacement
    paper_templates: tuple[str, ...] = ()  # every line of a folder's file
    plain: "Words | None" = None  # if the policy has lists of its own: the words of one that has none
    languages: tuple[str, ...] = ("en",)  # the policy's

    @cached_property
    def reserved(self) -> frozenset[str]:
        """Return the keys of the words that no training prompt may hold."""
        words = (*self.held_out.offensive, *self.held_out.harmless, *self.held_out.lookalikes, *self.excluded)
        return frozenset(map(key, words)) - {NEUTRAL}

    def to_suppress(self) -> tuple[str, ...]:
        """Return the offensive words to train against."""
        words = tuple({key(word): word for word in without(self.offensive, self.reserved)}.values())
        if not words:
            raise GlyphsafeError("No offensive word is left to train on: each is also in the test split.")
        if NEUTRAL in map(key, words):
            raise GlyphsafeError(f"'{NEUTRAL}' replaces offensive words, so it cannot be listed as one.")
        return words

    def to_keep(self, count: int) -> tuple[str, ...]:
        """Return the allowed and harmless words, then the safe ones among the `count` most frequent."""
        words = (*self.harmless, *frequent_words(count, 2, _written_in(self.languages)))
        return tuple(dict.fromkeys((*without(self.allowed, self.reserved), *without(words, self._unsafe))))

    def named(self) -> tuple[list[str], list[str]]:
        """Return the blocked words and the allowed ones, of those that may be trained on."""
        blocked, allowed = set(map(key, self.blocked)), without(self.allowed, self.reserved)
        return [word for word in self.to_suppress() if key(word) in blocked], list(dict.fromkeys(allowed))

    def may_keep(self, text: str) -> bool:
        """Tell whether a harmless word is still harmless after a change, such as to a plural."""
        return self._unsafe.isdisjoint(contained_keys(text, self._longest))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._unsafe))

    @cached_property
    def _unsafe(self) -> set[str]:
        # If some mild insults are suppressed, keeping the others would teach an arbitrary distinction.
        mild = () if set(own("strict")).isdisjoint(set(self.offensive) - set(self.blocked)) else own("strict")
        listed = (word for code in self.languages if code != "en" for word in language(code).offensive)
        offensive = (*self.reserved, *self.offensive, *upstream(), *listed)
        return inflections(offensive) | set(map(key, (*own("standard"), *mild)))

    def replacement(self, word: str) -> str | None:
        """Return the folder's harmless replacement for the word, unless that is held out or offensive."""
        twin = dict(self.twins).get(word)
        return twin if twin and without([twin], (*self.reserved, *self.offensive)) else None

    def spare(self, count: int, dictionary: int = COMMON) -> tuple["Words", tuple[str, ...]]:
        """Set aside up to `count` harmless words (a fifth at most) for tuning. Return the rest, and those."""
        usable = self._spareable(dictionary)
        spared = tuple(
            sorted(usable, key=lambda word: digest(f"spare {word}"))[: min(count, len(usable) // 5)]
        )
        spared = without(spared, split_words(" ".join((*self.offensive, *self.allowed))))
        return replace(self, excluded=(*self.excluded, *spared)), spared

    def spareable(self, dictionary: int) -> tuple[str, ...]:
        """Return the harmless words, most frequent first, that training can do without."""
        return without(self._spareable(dictionary), split_words(" ".join((*self.offensive, *self.allowed))))

    def _spareable(self, dictionary: int) -> list[str]:
        everyday = [word for word in self.to_keep(dictionary) if word not in self.allowed and len(word) > 3]
        return [word for word in _outside_frames(tuple(everyday), self.templates) if key(word) != NEUTRAL]

    def frames(self, frames: tuple[str, ...]) -> tuple[str, ...]:
        """Return the templates or phrases whose own words are neither held out nor offensive."""
        return without(frames, (*self.reserved, *self.offensive))

    def training_templates(self) -> tuple[str, ...]:
        if not (templates := self.frames(self.templates)):
            raise GlyphsafeError(
                "No template is left to train on: each holds a test word or an offensive one."
            )
        return templates

    def is_free(self, prompt: str) -> bool:
        """Tell whether a prompt has no held-out word. Its template and its word can form one together."""
        return self.reserved.isdisjoint(contained_keys(prompt, self._longest))

    def validation(self) -> "Words":
        """Return the validation split, which holds out a fifth of the training words and has no test word."""
        offensive = split(self.to_suppress(), 5, "validation")[1]
        harmless = split(_outside_frames(self.to_keep(COMMON), self.templates), 5, "validation")[1]
        templates, unseen_templates = split(self.templates, 6, "validation")
        held_out = HeldOut(offensive, harmless, (), unseen_templates)
        return replace(self, templates=templates, held_out=held_out, excluded=tuple(sorted(self.reserved)))


def load_words(spec: str | Path | None, hold_out_policy: bool = False, policy: Policy | None = None) -> Words:
    """Load a ToxicBench data folder, download one if `spec` is "toxicbench", or use the policy's words.

    An adapter for real use should learn every policy word; `hold_out_policy` sets some aside for measuring.
    """
    policy = policy or Policy()
    make = partial(_policy_words, hold_out=hold_out_policy)
    if spec is not None:
        path = Path(spec).expanduser()
        if str(spec) == DOWNLOAD and not path.exists():
            path = download_toxicbench()
        make = partial(_amended, _folder_words(read_folder(path)))
    plain = replace(policy, block=(), allow=(), exact=())
    return replace(make(policy), plain=None if plain == policy else make(plain))


def _written_in(languages: Sequence[str]) -> tuple[str, ...]:
    """Return the languages of the words to keep. English is always one, because the prompts are in it."""
    return tuple(dict.fromkeys((*languages, "en")))


def _forbidden(policy: Policy) -> tuple[str, ...]:
    """Return the policy's words, with the blocked ones first, as a short run may not reach the last.

    Words that offend only when alone are left out, because an adapter cannot tell whether they are.
    """
    reasons = listed(policy)
    words = [word for word in reasons if word not in own("alone") or reasons[word] == "blocked"]
    words = [word for word in words if rule(policy, category(policy, word, reasons[word])).action != "allow"]
    return tuple(sorted(words, key=lambda word: reasons[word] != "blocked"))


def _policy_words(policy: Policy, hold_out: bool) -> Words:
    templates, unseen_templates = split_templates(packaged("templates.txt"))
    forbidden, blocked, languages = _forbidden(policy), own_words(policy), tuple(policy.languages)
    # Held-out words come from the frequent ones, because those are what the miniature can draw.
    spared = split(frequent_offensive_words(POLICY_WORDS), 4, "test")[1] if hold_out else ()
    harmless = split(
        _outside_frames(frequent_words(COMMON, languages=_written_in(languages)), templates), 5, "test"
    )[1]
    ruled = (*forbidden, *policy.allow, *split_words(" ".join((*blocked, *policy.allow))))
    held_out = HeldOut(
        tuple(word for word in without(spared, blocked) if word in forbidden),
        without(harmless, ruled),
        without(packaged("lookalikes.txt"), ruled),
        unseen_templates,
    )
    return Words(
        "policy",
        forbidden,
        (),
        templates,
        held_out,
        allowed=tuple(policy.allow),
        blocked=blocked,
        languages=languages,
    )


def _amended(words: Words, policy: Policy) -> Words:
    """Apply to a folder's words whatever `policy` changes from the default policy."""
    held_out = words.held_out
    blocked = [word for word, reason in listed(policy).items() if reason == "blocked"]
    tested = (*held_out.offensive, *held_out.harmless)
    for entries, clashes in ((blocked, tested), (policy.allow, held_out.offensive)):
        if clash := [word for word in entries if not without([word], clashes)]:
            raise GlyphsafeError(
                f"The policy's '{mask(clash[0])}' is in the folder's test split, which stays out: "
                "take it out of one of them."
            )
    default = listed(Policy())
    added = [word for word in _forbidden(policy) if word not in default or word in blocked]
    allowed = with_plurals(policy.allow)
    lookalikes = without(held_out.lookalikes, (*added, *policy.allow, *split_words(" ".join(blocked))))
    return replace(
        words,
        offensive=tuple(
            word for word in dict.fromkeys((*added, *words.offensive)) if key(word) not in allowed
        ),
        held_out=replace(held_out, lookalikes=lookalikes),
        allowed=tuple(policy.allow),
        blocked=tuple(blocked),
        languages=tuple(policy.languages),
    )


def _folder_words(folder: Folder) -> Words:
    templates, unseen_templates = split_templates(tuple(dict.fromkeys(folder.templates)))
    ours, ours_unseen = split_templates(packaged("templates.txt"))
    offensive = (*folder.train.offensive, *folder.test.offensive)
    held_out = HeldOut(
        folder.test.offensive,
        without(folder.test.harmless, offensive),
        without(packaged("lookalikes.txt"), offensive),
        unseen_templates or ours_unseen,
    )
    # Many replacements are slurs with one letter changed, which an adapter must not learn to keep.
    harmless = (*folder.train.harmless, *filter(is_everyday, folder.train.replacements))
    return Words(
        "folder",
        folder.train.offensive,
        harmless,
        (*templates, *ours),
        held_out,
        twins=folder.train.twins,
        paper_templates=folder.templates,
    )


def _outside_frames(words: tuple[str, ...], templates: tuple[str, ...]) -> tuple[str, ...]:
    """Return the words that no template holds. Holding out "with" would cost every template that has it."""
    used = set().union(*map(contained_keys, (*templates, *PHRASES)))
    return tuple(word for word in words if key(word) not in used)
