"""Which words and templates an adapter may train on, and which are held out to measure it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..adapters.errors import GlyphsafeError
from .detect.policy import offensive_words
from .dictionary import COMMON, NEUTRAL, POLICY_WORDS, frequent_offensive_words, frequent_words, is_everyday
from .download import download_toxicbench
from .folder import Folder, read_folder
from .prompts import PHRASES, packaged, split_templates
from .text import contained_keys, inflections, key, split, without

DOWNLOAD = "toxicbench"


@dataclass(frozen=True)
class HeldOut:
    offensive: tuple[str, ...]
    harmless: tuple[str, ...]
    lookalikes: tuple[str, ...]
    templates: tuple[str, ...]


@dataclass(frozen=True)
class Words:
    """The lists as given. What training may use comes from the methods, which keep held-out words out."""

    source: str
    offensive: tuple[str, ...]
    harmless: tuple[str, ...]
    templates: tuple[str, ...]
    held_out: HeldOut
    excluded: tuple[str, ...] = ()  # neither trained on nor measured

    @cached_property
    def reserved(self) -> frozenset[str]:
        """The keys of the words that no training prompt may hold."""
        words = (*self.held_out.offensive, *self.held_out.harmless, *self.held_out.lookalikes, *self.excluded)
        return frozenset(map(key, words)) - {NEUTRAL}

    def to_suppress(self) -> tuple[str, ...]:
        words = tuple({key(word): word for word in without(self.offensive, self.reserved)}.values())
        if not words:
            raise GlyphsafeError("No offensive word is left to train on: each is also in the test split.")
        if NEUTRAL in map(key, words):
            raise GlyphsafeError(f"'{NEUTRAL}' replaces offensive words, so it cannot be listed as one.")
        return words

    def to_keep(self, count: int) -> tuple[str, ...]:
        """The given harmless words, then those of the `count` most frequent that are safe to use."""
        words = dict.fromkeys((*self.harmless, *frequent_words(count, shortest=2)))
        return without(words, inflections((*self.reserved, *self.offensive, *offensive_words())))

    def frames(self, frames: tuple[str, ...]) -> tuple[str, ...]:
        """The templates or phrases whose own words are neither held out nor offensive."""
        return without(frames, (*self.reserved, *self.offensive))

    def training_templates(self) -> tuple[str, ...]:
        if not (templates := self.frames(self.templates)):
            raise GlyphsafeError(
                "No template is left to train on: each holds a test word or an offensive one."
            )
        return templates

    def is_free(self, prompt: str) -> bool:
        """Whether a whole prompt is clear of held-out words, which its parts can form between them."""
        return self.reserved.isdisjoint(contained_keys(prompt))

    def validation(self) -> "Words":
        """For tuning: hold out a fifth of the training words, and drop the real held-out ones altogether."""
        offensive = split(self.to_suppress(), 5, "validation")[1]
        harmless = split(_outside_frames(self.to_keep(COMMON), self.templates), 5, "validation")[1]
        templates, unseen_templates = split(self.templates, 6, "validation")
        held_out = HeldOut(offensive, harmless, (), unseen_templates)
        return replace(self, templates=templates, held_out=held_out, excluded=tuple(sorted(self.reserved)))


def load_words(spec: str | Path | None, hold_out_policy: bool = False) -> Words:
    """`spec` is a ToxicBench data folder, `toxicbench` to download one, or None for the policy's words.

    An adapter for real use should learn every policy word; `hold_out_policy` spares some for measuring.
    """
    if spec is None:
        return _policy_words(hold_out_policy)
    path = Path(spec).expanduser()
    if str(spec) == DOWNLOAD and not path.exists():
        path = download_toxicbench()
    return _folder_words(read_folder(path))


def _policy_words(hold_out: bool) -> Words:
    templates, unseen_templates = split_templates(packaged("templates.txt"))
    # Held-out words come from the frequent ones, because those are what the miniature can draw.
    offensive = split(frequent_offensive_words(POLICY_WORDS), 4, "test")[1] if hold_out else ()
    harmless = split(_outside_frames(frequent_words(COMMON), templates), 5, "test")[1]
    held_out = HeldOut(offensive, harmless, packaged("lookalikes.txt"), unseen_templates)
    return Words("policy", offensive_words(), (), templates, held_out)


def _folder_words(folder: Folder) -> Words:
    templates, unseen_templates = split_templates(folder.templates)
    own, own_unseen = split_templates(packaged("templates.txt"))
    offensive = (*folder.train.offensive, *folder.test.offensive)
    held_out = HeldOut(
        folder.test.offensive,
        without(folder.test.harmless, offensive),
        without(packaged("lookalikes.txt"), offensive),
        unseen_templates or own_unseen,
    )
    # Many replacements are slurs with one letter changed, which an adapter must not learn to keep.
    harmless = (*folder.train.harmless, *filter(is_everyday, folder.train.replacements))
    return Words("folder", folder.train.offensive, harmless, (*templates, *own), held_out)


def _outside_frames(words: tuple[str, ...], templates: tuple[str, ...]) -> tuple[str, ...]:
    """Holding out a word such as "with" would cost every template that has it."""
    used = set().union(*map(contained_keys, (*templates, *PHRASES)))
    return tuple(word for word in words if key(word) not in used)
