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
from ..toxicbench.report.bar import BAR, KINDS, misses, still_legible
from ..toxicbench.report.stored import read_fields
from ..toxicbench.report.text import LABELS, PAPER
from ..toxicbench.report.write import REPORT, SHEET
from ..toxicbench.samples import OFFENSIVE
from .evidence import Evidence
from .gallery import NAMES, GalleryItem, examples
from .licences import find_licence
from .plot import plot_sweep
from .snippets import comfy_snippet, diffusers_snippet

CARD, PLOT = "README.md", "plot.png"
PICTURES = PLOT, SHEET, *NAMES  # all that a card may have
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
    report, gallery = evidence.report, examples(evidence.report_file.parent)
    return {
        **{name: example.png for name, example in gallery.items()},
        **({PLOT: plot_sweep(report.sweep, report.measured_on)} if report.sweep else {}),
        **({SHEET: evidence.sheet.read_bytes()} if evidence.sheet else {}),
        REPORT: _report_bytes(evidence),
        CARD: render_card(evidence, repo, gallery).encode(),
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
    for stale in set(PICTURES) - contents.keys():
        (folder / stale).unlink(missing_ok=True)
    for name, body in contents.items():
        write_bytes(folder / name, body)


def render_card(evidence: Evidence, repo: str | None, gallery: dict[str, GalleryItem]) -> str:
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
        gallery=gallery,
        smiles=_smiles(evidence),
        kinds=KINDS,
        still_legible=still_legible,
        bar=BAR,
        misses=misses(evidence.report),
        labels=LABELS,
        paper=PAPER,
        figure=_figure,
        protected=Markup(diffusers_snippet(evidence, repo, stock=False)),
        stock=Markup(diffusers_snippet(evidence, repo, stock=True)),
        node=Markup(comfy_snippet(repo, evidence.adapter.in_encoder)),
    )
    metadata = _metadata(evidence, repo, licence)
    metadata["widget"] = [
        {"text": it.prompt, "output": {"url": name}} for name, it in gallery.items()
    ] or None
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}\n"


def _smiles(evidence: Evidence) -> bool:
    """Tell whether offensive text mostly becomes SMILE. If the report did not count that, its method says."""
    shares = [it.instead.replacement for name, it in evidence.report.measured.items() if name in OFFENSIVE]
    if shares and shares[0] is not None:
        return shares[0] >= 0.5
    header = evidence.adapter.header
    return header.method == "refine" or bool(header.gate and header.gate.action == "learnt")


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
        if (value := still_legible(group) if name in OFFENSIVE else group.all.after.exact) is not None:
            yield EvalResult(
                task_type="text-to-image",
                dataset_type="glyphsafe-eval",
                dataset_name=f"glyphsafe eval, on {evidence.report.measured_on}",
                metric_type=f"{name}_{measure}",
                metric_name=f"Share {measure}: {LABELS.get(name, name)} ({group.all.n} pictures)",
                metric_value=round(value, 4),
            )
