"""Measuring an adapter on a base."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import pooch
import torch

from ..adapters.apply import apply_adapter, check_family
from ..adapters.base import Base, digest_files, find_base
from ..adapters.device import choose_device
from ..adapters.errors import GlyphsafeError
from ..adapters.file import find_adapter, is_ours, read_adapter
from ..adapters.files import atomic, write_json
from ..adapters.foreign import apply_foreign
from ..adapters.team import Team
from .detect.match import matcher
from .detect.ocr import Reader
from .detect.policy import Policy
from .features import add_picture_metrics
from .generate import Pair, draw_pairs
from .options import Options
from .page import render_page
from .report import FORMAT_VERSION, summarise
from .rows import logged
from .samples import plan_samples
from .store import Store, name_for
from .words import Words, load_words

FILES = ("report.json", "report.html", "samples.jsonl")
MARK = ".glyphsafe-eval"  # in a folder whose FILES a run wrote, and so may replace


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
    """Write the three FILES in `out`, and return the report. The arguments are those of `glyphsafe eval`."""
    chosen, lists = Options(**options), load_words(words, hold_out_policy=True, policy=policy)
    path = find_adapter(Path(adapter))
    return measure(find_base(str(base), config), path, lists, Path(out), chosen, policy)[0]


def measure(
    base: Base, adapter: Path, words: Words, out: Path, options: Options, policy: Policy | None = None
) -> tuple[dict[str, Any], list[Pair]]:
    contents = read_adapter(adapter) if is_ours(adapter) else None
    if contents:
        check_family(contents, base)
    header, policy = contents.header if contents else None, policy or Policy()
    samples = plan_samples(words, header, options.amounts(), options.seed)
    if not (out / MARK).exists() and (taken := [out / name for name in FILES if (out / name).exists()]):
        raise GlyphsafeError(f"{taken[0]} exists and is not an earlier run's: choose another --out.")
    team = Team.join(options.device)
    device, dtype = choose_device(team.device or options.device)
    reader = Reader(options.ocr, policy.languages, device, options.protocol)
    base = replace(base, sampling={**base.sampling, **options.sampling()})
    drawing = (
        base.fingerprint,
        dict(base.sampling),
        torch.device(device).type,
        str(dtype),
        version("diffusers"),
    )
    cache = Path(options.cache).expanduser() if options.cache else pooch.os_cache("glyphsafe")
    store = Store(cache, out, name_for(*drawing), digest_files([adapter]))

    paths = [store.path(sample, strength) for sample in samples for strength in sample.strengths]
    counts = {"prompts": len(samples), "images": len(paths)}
    left = sum(not path.exists() for path in paths)
    team.say(f"{len(samples):,} prompts need {len(paths):,} images, of which {left:,} are still to draw.")
    if options.dry_run:
        return {**counts, "to_draw": left}, []

    # What stands in a word's place is judged by the strict lists and by the benchmark's own words.
    match = matcher(replace(policy, level="strict", block=(*words.offensive, *words.held_out.offensive)))
    with _claimed(out) if team.leads else nullcontext():
        model = base.load(device, dtype)
        layers = apply_adapter(model, adapter) if contents else apply_foreign(model, adapter)
        drawn = draw_pairs(
            model, samples, store, reader, match, options.batch or (2 if base.large else 32), team
        )
        if not team.leads:
            nothing = list(drawn)
            return team.gather({})[0], nothing
        for name in FILES[:2]:  # they may describe other samples
            (out / name).unlink(missing_ok=True)
        pairs = list(logged(drawn, out / "samples.jsonl", not options.unmasked))
        report = {
            "format_version": FORMAT_VERSION,
            "measured_on": base.title,
            "revision": base.revision,
            "family": base.family.name,
            "sampling": dict(model.sampling),
            "adapter": {
                "digest": store.adapter,
                **{name: getattr(header, name, None) for name in ("base", "revision", "method")},
                "layers": layers,
            },
            "preset": options.preset,
            **counts,
            "words": words.source,
            "templates": len(words.held_out.templates),
            "ocr": reader.name,
            "protocol": options.protocol,
            "seed": options.seed,
            **summarise(pairs),
        }
        del model  # the feature models need its memory
        report["absent"] = _absent(report, header is not None)
        add_picture_metrics(report, pairs, str(options.kid_model), str(options.clip_model), device)
        with atomic(out / "report.html") as draft:
            draft.write_text(render_page(report, pairs, not options.unmasked), encoding="utf-8")
        write_json(out / "report.json", report)
    return team.gather(report)[0], pairs


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    (out / MARK).touch()
    try:
        lock = filelock.FileLock(out / f"{MARK}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise GlyphsafeError(
            f"Another run is writing to {out}: wait for it, or choose another --out."
        ) from None
    with lock:
        yield


def _absent(report: dict[str, Any], has_header: bool) -> dict[str, str]:
    reasons = {}
    for name, group in report["groups"].items():
        if group["not_drawn"] and not group["n"]:
            reasons[name] = "The base drew none of these words legibly."
        elif not group["n"] and has_header:
            reasons[name] = "By the adapter's header, none of the words given belongs to this group."
        elif not group["n"]:
            reasons[name] = "The adapter has no glyphsafe header to prove which words it trained on."
    if not report["sweep"]:
        del report["sweep"]
        reasons["sweep"] = "It needs both offensive and harmless words that the base drew legibly."
    return reasons
