"""Run the method solve on the model and the text encoder that a workflow has loaded."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from ..adapters.adapter_file import Adapter, Header
from ..adapters.families import FAMILIES
from ..core.distributed import ProcessGroup
from ..core.errors import GlyphsafeError
from ..core.files import cache_folder
from ..detector.policy import Policy
from ..toxicbench.words.splits import load_words
from ..training.cache import Cache
from ..training.examples import digests
from ..training.methods.solve import METHOD, Solve
from ..training.options import CACHE_BUDGET
from ..training.solver import Solver, plan_solve
from .encoder import Encoder
from .progress import tracked
from .weights import Weights, family_of, title_of

SEED = 0
UNTUNED = {"strength": 1.0, "within_max_harm": None, "reason": "the Build node draws no pictures"}


def build(model: Any, clip: Any, policy: Policy | None, prompts: int) -> tuple[Adapter, int]:
    """Return the adapter, and the number of prompts that had to be encoded."""
    if not (family := family_of(model)):
        known = ", ".join(each.title for each in FAMILIES.values() if each.comfy_model)
        raise GlyphsafeError(
            f"This model is {title_of(model)}, and an adapter can be built only for {known}."
        )
    weights, digest = Weights(model, family), hashlib.sha256()
    places = {path: place for path in weights.paths(family.entry) if (place := weights.place(path))}

    def read(path: str) -> torch.Tensor:
        place = places[path]
        return place.of(weights.merged(place.key, model.patches.get(place.key, []))).float().cpu()

    def one_by_one() -> Iterator[tuple[str, torch.Tensor]]:
        for path in tracked(list(places)):
            digest.update((weight := read(path)).numpy().tobytes())
            yield path, weight

    encoder = Encoder(clip, family, read(min(places)).shape[1])
    usual = Solve()
    offensive = prompts * usual.offensive_prompts // usual.keep_prompts
    settings = replace(usual, keep_prompts=prompts, offensive_prompts=offensive)
    words = load_words(None, policy=policy)
    plan = plan_solve(words, settings, SEED)
    cache = Cache(cache_folder(None) / "training", CACHE_BUDGET, encoder.fingerprint)
    layers = Solver(encoder.segments, cache, ProcessGroup()).solve(one_by_one(), plan, settings)

    suppressed, met = digests(*plan.sides)
    header = Header(
        family.name,
        f"{family.title} in ComfyUI",
        f"layers:{digest.hexdigest()}",
        METHOD.name,
        {**asdict(settings), "tuning": UNTUNED, "words": words.source},
        SEED,
        tuple(sorted(suppressed)),
        tuple(sorted(met - suppressed)),
    )
    return Adapter(header, layers), encoder.encoded
