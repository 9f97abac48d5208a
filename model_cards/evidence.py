"""`Evidence` is an adapter and the report that measured those very bytes. A card is made of nothing else."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..adapters.adapter_file import FILE_NAME, Adapter, find_adapter, read_adapter
from ..core.digests import digest_files
from ..core.errors import GlyphsafeError
from ..core.text_files import read_text
from ..toxicbench.report.model import FORMAT_VERSION, Report
from ..toxicbench.report.write import REPORT, SHEET

MAX_BYTES = 10_000_000


@dataclass(frozen=True)
class Evidence:
    weights: Path
    adapter: Adapter
    digest: str
    report: Report
    report_file: Path

    @property
    def sheet(self) -> Path | None:
        """Return the report's sheet of samples, but only if it is known to be masked."""
        path = self.report_file.with_name(SHEET)
        return path if self.report.masked and path.is_file() else None


def load_evidence(folder: Path, report: Path | None = None) -> Evidence:
    """Load an adapter and find its report.

    `folder` is the adapter's file or folder, or holds a folder named `adapter` as the demo's does.
    """
    nested = folder / "adapter" / FILE_NAME
    weights = find_adapter(nested if nested.exists() and not (folder / FILE_NAME).exists() else folder)
    adapter, digest = read_adapter(weights), digest_files([weights])
    cure = f"run `glyphsafe eval --adapter {weights.parent} --base B --out {weights.parent / 'report'}`"
    if not (files := [file for file in _report_files(weights, report) if file.is_file()]):
        raise GlyphsafeError(f"{weights} has no report: {cure}, or give the report's folder as --report.")
    for file in files:
        fields = _read(file)
        if isinstance(named := fields.get("adapter"), dict) and named.get("digest") == digest:
            return Evidence(weights, adapter, digest, _parse(fields, file), file)
    raise GlyphsafeError(f"{weights} is not the file that {files[0]} measured: {cure}.")


def _report_files(weights: Path, given: Path | None) -> Iterator[Path]:
    if given:
        yield given / REPORT if given.is_dir() else given
    else:
        home = weights.absolute().parent
        yield from (folder / REPORT for folder in (home / "report", home.parent / "report", home))


def _read(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(file, MAX_BYTES))
        newer = fields["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError):
        raise GlyphsafeError(f"{file} is not a report of glyphsafe's: run `glyphsafe eval` again.") from None
    if newer:
        raise GlyphsafeError(f"{file} has format version {fields['format_version']}: upgrade glyphsafe.")
    return fields


def _parse(fields: dict[str, Any], file: Path) -> Report:
    try:
        report = Report.model_validate(fields)
    except ValidationError as error:
        raise _unusable(file, ".".join(map(str, error.errors()[0]["loc"]))) from None
    for key in ("sampling", "templates", "seed"):  # a card states these
        if getattr(report, key) is None:
            raise _unusable(file, key)
    for key in ("kid", "clip_score"):
        if (metric := getattr(report, key)) and "all" not in metric.groups:
            raise _unusable(file, f"{key}.groups.all")
    return report


def _unusable(file: Path, key: str) -> GlyphsafeError:
    return GlyphsafeError(f"{file} has no usable {key!r}: run `glyphsafe eval` again.")
