"""Measuring an adapter on a base."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..adapters.base import Base, digest_files, find_base
from ..adapters.device import choose_device
from ..adapters.errors import GlyphsafeError, first_line
from ..adapters.file import find_adapter
from ..adapters.model import Model
from ..adapters.team import Team
from ..adapters.trial import Trial, read_header
from .detect.ocr import Reader
from .detect.policy import Policy
from .features import add_picture_metrics
from .generate import announce, draw_pairs
from .options import Options
from .results import claimed, describe, judge, refuse_foreign, write_results
from .samples import Sample, plan_samples
from .store import Store, cache_folder, name_for
from .words import Words, load_words


def evaluate(
    base: str | Path,
    adapter: str | Path,
    out: str | Path,
    *,
    words: str | Path | None = None,
    policy: Policy | None = None,
    config: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write the files in `out`, and return the report. The arguments are those of `glyphsafe eval`."""
    chosen, lists = Options(**options), load_words(words, hold_out_policy=True, policy=policy)
    path = find_adapter(Path(adapter))
    return measure(find_base(str(base), config), path, lists, Path(out), chosen, policy)


def measure(
    base: Base, adapter: Path, words: Words, out: Path, options: Options, policy: Policy | None = None
) -> dict[str, Any]:
    header, policy = read_header(adapter, base), policy or Policy()
    samples = plan_samples(words, header, options.amounts(), options.seed)
    refuse_foreign(out)
    team = Team.join(options.device)
    device, dtype = choose_device(team.device or options.device)
    reader = Reader(options.ocr, policy.languages, device, options.protocol)
    base = replace(base, sampling={**base.sampling, **options.sampling()}, quantised=options.quantise)
    store = Store(
        cache_folder(options.cache), out, drawing_name(base, device, dtype), digest_files([adapter])
    )
    counts = announce(samples, store, team)
    if options.dry_run:
        return counts

    match = judge(policy, (*words.offensive, *words.held_out.offensive))
    with claimed(out) if team.leads else nullcontext():
        model = base.load(device, dtype)
        trial = Trial(model, adapter)
        batch = options.batch or drawing_batch(base)
        drawn = draw_pairs(partial(_draw, model, trial), samples, store, reader, match, batch, team)
        if not team.leads:
            list(drawn)
            return team.gather({})[0]
        facts = describe(words, header, digest=store.adapter, layers=trial.layers) | {
            "measured_on": base.title,
            "revision": base.revision,
            "family": base.family.name,
            "sampling": dict(model.sampling),
            "quantised": options.quantise,
            "preset": options.preset,
            "ocr": reader.name,
            "protocol": options.protocol,
            "seed": options.seed,
        }
        del model, trial  # they go with the last picture, as the feature models need the memory
        add = partial(add_picture_metrics, options=options, device=device)
        report = write_results(out, drawn, facts, not options.unmasked, add)
    return team.gather(report)[0]


def drawing_batch(base: Base) -> int:
    return 1 if base.large else 32


def drawing_name(base: Base, device: str, dtype: torch.dtype) -> str:
    """Names all that decides a picture of the base, but for its prompt and seed."""
    kind = torch.device(device).type
    return name_for(base.fingerprint, dict(base.sampling), kind, str(dtype), version("diffusers"))


@contextmanager
def drawing() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        raise GlyphsafeError(
            f"The base could not draw ({first_line(error)}): check --size, or lower --batch, and run again."
        ) from error


def _draw(model: Model, trial: Trial, samples: Sequence[Sample], strength: float) -> list[Image.Image]:
    with trial.at(strength), drawing():
        return model.sample(model.encode([s.prompt for s in samples]), [s.seed for s in samples])
