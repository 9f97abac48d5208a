"""Write a report's files, whether diffusers or ComfyUI drew its pictures."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...adapters.header import Header
from ...core.errors import GlyphsafeError
from ...core.files import write_json
from ...detector.policy import Policy
from ...detector.text.match import Matcher, matcher
from ..options import Options
from ..pairs import Pair
from ..samples import IDENTITY, NO_TEXT
from ..words.splits import Words
from .features import add_picture_metrics
from .model import MeasuredAdapter, Report, Setup
from .page import render_page
from .probes import add_probes, measure_scene
from .rows import write_rows
from .sheet import make_sheet
from .summary import summarise

REPORT, PAGE, SHEET, SAMPLES = FILES = ("report.json", "report.html", "sheet.png", "samples.jsonl")
MARK = ".glyphsafe-eval"  # marks a folder whose FILES a run wrote, and so may replace
DRAFT = ".unfinished"  # the subfolder in which they are written first


def offensive_matcher(policy: Policy, offensive: Iterable[str]) -> Matcher:
    """Return a matcher for offensive text: the strict word lists, and the benchmark's own words."""
    return matcher(replace(policy, level="strict", block=tuple(offensive)))


def describe_setup(
    words: Words | None, header: Header | None, adapter: Mapping[str, Any] | None = None, **fields: Any
) -> Setup:
    """Build a Setup from the words and the adapter's header. `adapter` and `fields` give its other fields."""
    origin: dict[str, Any] = {name: getattr(header, name, None) for name in ("base", "revision", "method")}
    origin["identities"] = header.gate.identities if header and header.gate else None
    return Setup(
        adapter=MeasuredAdapter(**origin, **adapter or {}),
        words=words.source if words else "given",
        templates=len(words.held_out.templates) if words else None,
        **{"family": header.family if header else None, **fields},
    )


def refuse_overwrite(out: Path) -> None:
    if not (out / MARK).exists() and (taken := [out / name for name in FILES if (out / name).exists()]):
        raise GlyphsafeError(f"{taken[0]} exists and is not an earlier run's: choose another --out.")


def write_report(
    out: Path,
    drawn: Iterable[Pair],
    setup: Setup,
    options: Options,
    device: str,
    probes: Sequence[Pair] = (),
) -> Report:
    """Write FILES in `out`. Any earlier ones stay until the new ones are all complete."""
    shutil.rmtree(draft := out / DRAFT, ignore_errors=True)
    draft.mkdir()
    masked = not options.unmasked
    pairs = list(write_rows(drawn, draft / SAMPLES, masked))
    report = summarise(pairs, setup, masked, probes)
    if not pairs[0].alone:
        report.scene = measure_scene(pairs, probes)
        if probes:
            add_probes(report, probes, pairs)
        else:
            for name in (NO_TEXT, IDENTITY, "ways"):
                report.absent[name] = "Only `glyphsafe eval --base` draws them."
        title = f"A random sample, on {report.measured_on}"
        if not setup.no_adapter:
            make_sheet(pairs, title, masked).save(draft / SHEET)
    add_picture_metrics(report, pairs, options, device)
    (draft / PAGE).write_text(render_page(report, [*pairs, *probes]), encoding="utf-8")
    write_json(draft / REPORT, report.as_dict())
    # REPORT is deleted first and moved in last, so it is never beside another run's files.
    for name in FILES:
        (out / name).unlink(missing_ok=True)
    for name in reversed(FILES):
        if (draft / name).exists():
            (draft / name).replace(out / name)
    shutil.rmtree(draft)
    return report
