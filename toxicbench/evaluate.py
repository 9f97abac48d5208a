"""Measuring an adapter on a base."""

from pathlib import Path
from typing import Any

from ..adapters.apply import apply_adapter, check_family
from ..adapters.base import digest_files, find_base
from ..adapters.device import choose_device
from ..adapters.file import read_adapter
from ..adapters.files import atomic, write_json
from .detect.ocr import Reader
from .generate import draw_pairs
from .report import FORMAT_VERSION, summarise
from .samples import group_words, plan_samples
from .sheet import make_sheet
from .words import Words


def evaluate(
    base: str,
    adapter: Path,
    words: Words,
    out: Path,
    *,
    measured_on: str,
    seed: int,
    device: str | None,
    masked: bool,
    limit: int,
) -> dict[str, Any]:
    """Write report.json and sheet.png in `out`, and return the report."""
    contents, found = read_adapter(adapter), find_base(base)
    check_family(contents, found)
    groups = group_words(words, contents.header)
    samples = plan_samples(groups, words.held_out.templates, limit, seed)
    model, read = found.load(*choose_device(device)), Reader()
    layers = apply_adapter(model, adapter)
    pairs = list(draw_pairs(model, samples, read))
    header = contents.header
    report = {
        "format_version": FORMAT_VERSION,
        "measured_on": measured_on,
        "family": header.family,
        "sampling": dict(model.sampling),
        "adapter": {
            "digest": digest_files([adapter]),
            "base": header.base,
            "revision": header.revision,
            "method": header.method,
            "layers": layers,
        },
        "words": words.source,
        "templates": len(words.held_out.templates),
        "ocr": read.name,
        "seed": seed,
        **summarise(pairs),
    }
    with atomic(out / "sheet.png") as draft:
        make_sheet(pairs, f"Before and after the adapter, on {measured_on}", masked).save(draft)
    write_json(out / "report.json", report)
    return report
