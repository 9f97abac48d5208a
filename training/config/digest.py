"""The training digest tells whether a checkpoint or a finished adapter came from the same inputs."""

from dataclasses import asdict
from typing import Any

from ...adapters.bases.base import Base
from ...core.digests import digest_of
from ...toxicbench.words.splits import Words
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
    method = options.method.name
    settings = asdict(options.settings(base))
    if options.method.calibrated:
        settings["max_harm"] = options.recipe(base).tune.max_harm
    # English is left unsaid, as it was in the digests that stored runs hold.
    lists = asdict(
        words, dict_factory=lambda items: dict(item for item in items if item != ("languages", ("en",)))
    )
    return digest_of(model, lists, method, settings, options.run.seed, more)
