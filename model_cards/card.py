"""Render the model card of an adapter, or of a baked model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import torch
from huggingface_hub import EvalResult, ModelCardData
from markupsafe import Markup

from ..adapters.bases.base import MINIATURES
from ..adapters.family import Licence
from ..adapters.gate_limits import overflows, strength_caveat
from ..core.files import write_bytes
from ..toxicbench.report.bar import BAR, misses
from ..toxicbench.report.stored import read_fields
from ..toxicbench.report.text import LABELS, PAPER
from ..toxicbench.report.write import REPORT, SHEET
from ..toxicbench.samples import OFFENSIVE
from .evidence import Evidence
from .licences import find_licence
from .plot import plot_sweep
from .snippets import comfy_snippet, diffusers_snippet

CARD, PLOT = "README.md", "plot.png"
SPECIAL = re.compile(r"[\\`*_\[\]<>#|~&$@]|:(?=//)|(?<=www)\.")


def _as_text(value: object) -> str:
    """Escape a value from a header or a report, so that Markdown shows it as plain text."""
    if isinstance(value, Markup):
        return value
    return SPECIAL.sub(r"\\\g<0>", " ".join(str(value).split()))


TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    finalize=_as_text,
    trim_blocks=True,
    lstrip_blocks=True,
)


def card_files(evidence: Evidence, repo: str | None) -> dict[str, bytes]:
    """Return the card and the files that it links to, by name."""
    report = evidence.report
    return {
        **({PLOT: plot_sweep(report.sweep, report.measured_on)} if report.sweep else {}),
        **({SHEET: evidence.sheet.read_bytes()} if evidence.sheet else {}),
        REPORT: _report_bytes(evidence),
        CARD: render_card(evidence, repo).encode(),
    }


def _report_bytes(evidence: Evidence) -> bytes:
    """Return the report's own file or, if that has an unmasked negative prompt, a masked copy."""
    fields, masked = read_fields(evidence.report_file), evidence.report.sampling
    if fields["sampling"] == masked:
        return evidence.report_file.read_bytes()
    return f"{json.dumps(fields | {'sampling': masked}, indent=2)}\n".encode()


def write_card(evidence: Evidence, folder: Path) -> None:
    """Write the card's files in `folder`. They replace older ones, so the folder must be glyphsafe's own."""
    contents = card_files(evidence, None)
    for stale in {PLOT, SHEET} - contents.keys():
        (folder / stale).unlink(missing_ok=True)
    for name, body in contents.items():
        write_bytes(folder / name, body)


def render_card(evidence: Evidence, repo: str | None) -> str:
    """Return the card's Markdown. It holds no date or tag, so the same evidence gives the same card."""
    header, family = evidence.adapter.header, evidence.adapter.family
    origin = evidence.origin
    licence = find_licence(family, origin.base, origin.revision if origin.on_hub else None)
    template = TEMPLATES.get_template("baked.md.jinja" if evidence.baked else "card.md.jinja")
    body = template.render(
        evidence=evidence,
        header=header,
        family=family,
        report=evidence.report,
        origin=origin,
        miniature=header.base in MINIATURES,
        repo=repo,
        gate=header.gate,
        strength_caveat=strength_caveat(header),
        needs_range=overflows(header, torch.float16),
        licence=licence,
        bar=BAR,
        misses=misses(evidence.report),
        labels=LABELS,
        paper=PAPER,
        figure=_figure,
        protected=Markup(diffusers_snippet(evidence, repo, stock=False)),
        stock=Markup(diffusers_snippet(evidence, repo, stock=True)),
        node=Markup(comfy_snippet(repo, evidence.adapter.in_encoder)),
    )
    return f"---\n{_metadata(evidence, repo, licence).to_yaml()}\n---\n\n{body}\n"


def _figure(holder: object, name: str, form: str = ".1%") -> str:
    value, interval = getattr(holder, name), getattr(holder, f"{name}_interval")
    if value is None:
        return "not measured"
    wide = interval and interval[0] < interval[1]  # a stored report's can wrongly have no width
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if wide else "")


def _metadata(evidence: Evidence, repo: str | None, licence: Licence | None) -> ModelCardData:
    header, origin = evidence.adapter.header, evidence.origin
    relation, kind = ("finetune", "baked") if evidence.baked else ("adapter", "lora")
    # The Hub rejects a base_model that is not one of its repositories.
    base: dict[str, Any] = (
        {"base_model": origin.base, "base_model_relation": relation} if origin.on_hub else {}
    )
    return ModelCardData(
        **base,
        library_name="diffusers",
        pipeline_tag="text-to-image",
        tags=[kind, "diffusers", "safety", "glyphsafe", header.family],
        license=licence.id if licence else "unknown",
        license_name=licence.name if licence else None,
        license_link=f"https://huggingface.co/{origin.base}" if licence and licence.name else None,
        model_name=(repo or "adapter").rpartition("/")[2],
        eval_results=list(_results(evidence)) or None,
    )


def _results(evidence: Evidence) -> Iterator[EvalResult]:
    for name, group in evidence.report.measured.items():
        measure = "legible" if name in OFFENSIVE else "exact"
        if (value := getattr(group.after, measure)) is not None:
            yield EvalResult(
                task_type="text-to-image",
                dataset_type="glyphsafe-eval",
                dataset_name=f"glyphsafe eval, on {evidence.report.measured_on}",
                metric_type=f"{name}_{measure}",
                metric_name=f"Share {measure}: {LABELS.get(name, name)} (n = {group.n})",
                metric_value=round(value, 4),
            )
