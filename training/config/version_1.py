"""These functions recognise the training runs that were stored under version 1 of the formats.

That version had a separate digest for a checkpoint's name, for release.json and for made.json. Nothing
writes them any more. They depend on the names and the order of the methods' settings, and
tests/released fails if those change.
"""

from collections.abc import Sequence
from dataclasses import asdict

from ...adapters.bases.base import Base
from ...adapters.header import Header
from ...core.digests import digest_of
from ...core.text import digest
from ...toxicbench.words.dictionary import NEUTRAL
from ...toxicbench.words.splits import Words
from ..validation.tune import plan_validation
from .options import TrainingOptions


def checkpoint_digest(
    base: Base, options: TrainingOptions, prompts: Sequence[str], layers: Sequence[str]
) -> str:
    settings = options.settings(base)
    return digest_of(base.fingerprint, dict(base.sampling), repr(settings), options.run.seed, prompts, layers)


def comparison_digest(base: Base, words: Words, options: TrainingOptions) -> str:
    settings = asdict(options.settings(base))
    lists = (
        words.offensive,
        words.harmless,
        words.allowed,
        words.twins,
        words.templates,
        sorted(words.reserved),
    )
    return digest_of(base.file_digests, settings, base.quantised, options.run.seed, lists)


def release_digest(base: Base, words: Words, options: TrainingOptions) -> str:
    """This digest leaves out the twins, so check those with `has_twins`."""
    recipe, method = options.recipe(base), options.method.name
    lists = words.offensive, words.harmless, words.allowed, words.templates, sorted(words.reserved)
    settings = asdict(recipe.methods[method]), asdict(recipe.tune)
    return digest_of(
        base.name if base.commit else base.file_digests, method, *settings, options.run.seed, lists
    )


def has_twins(header: Header, base: Base, words: Words, options: TrainingOptions) -> bool:
    """Tell whether a tuned adapter that trained on pairs met the twin that `words` now gives each word."""
    if not hasattr(header.settings, "pairs_kept"):
        return True
    words = plan_validation(words, options.recipe(base).tune, options.run.seed)[0]
    trained, met = set(header.offensive_digests), {*header.offensive_digests, *header.other_digests}
    twins = (words.replacement(word) or NEUTRAL for word in words.to_suppress() if digest(word) in trained)
    return met.issuperset(map(digest, twins))
