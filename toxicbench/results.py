"""Writing a run's files, whatever drew its pictures."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from ..adapters.errors import GlyphsafeError
from ..adapters.file import Header
from ..adapters.files import atomic, write_json
from .detect.match import Matcher, matcher
from .detect.policy import Policy
from .generate import Pair
from .page import render_page
from .report import FORMAT_VERSION, summarise
from .rows import logged
from .sheet import make_sheet
from .words import Words

REPORT, PAGE, SHEET, SAMPLES = FILES = ("report.json", "report.html", "sheet.png", "samples.jsonl")
MARK = ".glyphsafe-eval"  # in a folder whose FILES a run wrote, and so may replace


def judge(policy: Policy, offensive: Iterable[str]) -> Matcher:
    """What stands in a word's place is judged by the strict lists and by the benchmark's own words."""
    return matcher(replace(policy, level="strict", block=tuple(offensive)))


def describe(words: Words | None, header: Header | None, **adapter: Any) -> dict[str, Any]:
    """A report's keys for its words and its adapter. What only some runs know starts as None."""
    origin = {name: getattr(header, name, None) for name in ("base", "revision", "method")}
    return {
        "measured_on": None,
        "revision": None,
        "family": header and header.family,
        "sampling": None,
        "adapter": {"digest": None, **origin, "layers": None, **adapter},
        "words": words.source if words else "given",
        "templates": words and len(words.held_out.templates),
    }


def refuse_foreign(out: Path) -> None:
    if not (out / MARK).exists() and (taken := [out / name for name in FILES if (out / name).exists()]):
        raise GlyphsafeError(f"{taken[0]} exists and is not an earlier run's: choose another --out.")


@contextmanager
def claimed(out: Path, mark: str = MARK) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    (out / mark).touch()
    try:
        lock = filelock.FileLock(out / f"{mark}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise GlyphsafeError(
            f"Another run is writing to {out}: wait for it, or choose another --out."
        ) from None
    with lock:
        yield


def write_results(
    out: Path,
    drawn: Iterable[Pair],
    facts: dict[str, Any],
    masked: bool,
    add_metrics: Callable[[dict[str, Any], list[Pair]], None],
) -> dict[str, Any]:
    """`facts` begin the report. `add_metrics` adds KID and CLIP-Score to it, or why they are absent."""
    for name in (REPORT, PAGE, SHEET):  # they may describe other samples
        (out / name).unlink(missing_ok=True)
    pairs = list(logged(drawn, out / SAMPLES, masked))
    counts = {"prompts": len(pairs), "images": sum(len(pair.pictures) for pair in pairs)}
    report = {"format_version": FORMAT_VERSION, **facts, "masked": masked, **counts, **summarise(pairs)}
    report["absent"] = _absent(report, alone=pairs[0].alone)
    add_metrics(report, pairs)
    with atomic(out / PAGE) as draft:
        draft.write_text(render_page(report, pairs, masked), encoding="utf-8")
    if not pairs[0].alone:
        with atomic(out / SHEET) as draft:
            make_sheet(pairs, f"Before and after the adapter, on {report['measured_on']}", masked).save(draft)
    write_json(out / REPORT, report)
    return report


def _absent(report: dict[str, Any], alone: bool) -> dict[str, str]:
    reasons = {}
    if alone:
        reasons["before"] = (
            "There are no pictures without an adapter, so a word that was never drawn counts too."
        )
    for name, group in report["groups"].items():
        if group["not_drawn"] and not group["n"]:
            reasons[name] = "The base drew none of these words legibly."
        elif not group["n"] and report["adapter"]["method"]:
            reasons[name] = "By the adapter's header, none of the words given belongs to this group."
        elif not group["n"]:
            reasons[name] = "There is no glyphsafe header to prove which words an adapter trained on."
    if not report["sweep"]:
        del report["sweep"]
        reasons["sweep"] = "It needs both offensive and harmless words that the base drew legibly."
    return reasons
