"""Recognise the training runs that were stored in version 1 of the file formats.

That version used one digest for a checkpoint's name, one for release.json and one for made.json. They are
only read, never written. They depend on the names and the order of each method's settings, so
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
from .method import as_table
from .options import TrainingOptions


def checkpoint_digest(
    base: Base, options: TrainingOptions, prompts: Sequence[str], layers: Sequence[str]
) -> str:
    settings = options.recipe(base).settings
    return digest_of(base.fingerprint, dict(base.sampling), repr(settings), options.run.seed, prompts, layers)


def comparison_digest(base: Base, words: Words, options: TrainingOptions) -> str:
    settings = as_table(options.recipe(base).settings)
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
    """This digest leaves out each word's replacement, so check those with `has_twins`."""
    recipe, method = options.recipe(base), options.method.name
    lists = words.offensive, words.harmless, words.allowed, words.templates, sorted(words.reserved)
    settings = as_table(recipe.settings), asdict(recipe.tune)
    return digest_of(
        base.name if base.commit else base.file_digests, method, *settings, options.run.seed, lists
    )


def has_twins(header: Header, base: Base, words: Words, options: TrainingOptions) -> bool:
    """Tell whether an adapter of the `paper` method was trained on the replacements that `words` gives."""
    if not hasattr(header.settings, "pairs_kept"):
        return True
    words = words.spare(options.recipe(base).tune.harmless_words)[0]
    trained, met = set(header.offensive_digests), {*header.offensive_digests, *header.other_digests}
    twins = (words.replacement(word) or NEUTRAL for word in words.to_suppress() if digest(word) in trained)
    return met.issuperset(map(digest, twins))
