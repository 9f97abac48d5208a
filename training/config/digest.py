"""The training digest tells whether a checkpoint or a finished adapter came from the same inputs."""

from dataclasses import asdict
from typing import Any

from ...adapters.bases.base import Base
from ...core.digests import digest_of
from ...toxicbench.words.splits import Words
from .method import as_table
from .options import TrainingOptions


def training_digest(
    base: Base, words: Words, options: TrainingOptions, *, any_copy: bool = False, **more: Any
) -> str:
    """Digest the base, every word list, the method, its settings, the seed and whatever `more` holds.

    A recipe's [run] table is left out, so a run that lacked memory can resume with other settings.
    With `any_copy`, a quantised base and a later commit of a Hub base also count as the same base.
    """
    model: object = base.fingerprint, dict(base.sampling)
    if any_copy:
        model = base.name if base.commit else (base.file_digests, dict(base.sampling))
    recipe = options.recipe(base)
    settings = as_table(recipe.settings)
    if options.method.is_gate:
        settings["max_harm"] = recipe.tune.max_harm
        # Settings that are not in use are left out, so that the digests of released versions still match.
        unused = ("sentences", 0), ("by_length", False)
        settings = {name: value for name, value in settings.items() if (name, value) not in unused}
        settings |= {"prompts": digest_of(options.prompts)} if options.prompts else {}
    # The default language is left out, so that the digests of released versions still match.
    lists = asdict(
        words, dict_factory=lambda items: dict(item for item in items if item != ("languages", ("en",)))
    )
    return digest_of(model, lists, options.method.name, settings, options.run.seed, more)
