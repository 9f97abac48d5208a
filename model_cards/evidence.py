"""`Evidence` is an adapter, or a baked model, together with the report that measured that exact file."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ..adapters.adapter_file import FILE_NAME, SHIPPED, Adapter, find_adapter, read_adapter
from ..adapters.baking.baked import Baked, find_baked
from ..adapters.baking.record import BakeRecord
from ..adapters.header import Header
from ..core.digests import digest_files
from ..core.errors import GlyphsafeError
from ..toxicbench.report.model import Report
from ..toxicbench.report.stored import measured_digest, read_fields, report_folders
from ..toxicbench.report.write import REPORT, SHEET


@dataclass(frozen=True)
class Evidence:
    weights: Path
    adapter: Adapter | BakeRecord
    digest: str
    report: Report
    report_file: Path
    baked: Baked | None = None

    @property
    def origin(self) -> Header | BakeRecord:
        """Return the record that names the base model, whose licence also applies to these weights."""
        return self.baked.record if self.baked else self.adapter.header

    @property
    def is_shipped(self) -> bool:
        return self.weights.resolve().parent.parent == SHIPPED.resolve()

    @property
    def sheet(self) -> Path | None:
        """Return the report's sheet of samples, but only if it is known to be masked."""
        path = self.report_file.with_name(SHEET)
        return path if self.report.masked and path.is_file() and path.stat().st_size else None


def load_evidence(folder: Path, report: Path | None = None) -> Evidence:
    """Load an adapter and find its report.

    `folder` is the adapter's file or folder, or holds a folder named `adapter` as the demo's does.
    It may also be a baked model.
    """
    if baked := find_baked(folder):
        found, file = _find_report(baked.source, baked.digest, baked.folder, report)
        if "before" in found.absent:
            cure = _eval_command(baked.source, baked.folder)
            raise GlyphsafeError(
                f"{file} has no pictures from before the baking, which a card needs: {cure}."
            )
        return Evidence(baked.source, baked.record, baked.digest, found, file, baked)
    nested = folder / "adapter" / FILE_NAME
    weights = find_adapter(nested if nested.exists() and not (folder / FILE_NAME).exists() else folder)
    adapter, digest = read_adapter(weights), digest_files([weights])
    return Evidence(weights, adapter, digest, *_find_report(weights, digest, weights.parent, report))


def _find_report(weights: Path, digest: str, home: Path, given: Path | None) -> tuple[Report, Path]:
    """Return the report that measured `weights`: the one that is given, or else one in or beside `home`."""
    places = [folder / REPORT for folder in report_folders(home)]
    if given:
        places = [given / REPORT if given.is_dir() else given]
    cure = _eval_command(weights, home)
    if not (files := [file for file in places if file.is_file()]):
        raise GlyphsafeError(f"{weights} has no report: {cure}, or give the report's folder as --report.")
    for file in files:
        if measured_digest(file) == digest:
            return _parse(file), file
    raise GlyphsafeError(f"{weights} is not the file that {files[0]} measured: {cure}.")


def _eval_command(weights: Path, home: Path) -> str:
    return f"run `glyphsafe eval --adapter {weights} --base B --out {home / 'report'}`"


def _parse(file: Path) -> Report:
    try:
        report = Report.model_validate(read_fields(file))
    except ValidationError as error:
        raise _unusable(file, ".".join(map(str, error.errors()[0]["loc"]))) from None
    if report.sweep and not report.sweep.points:
        report.sweep = None
    for key in ("sampling", "templates", "seed"):  # a card states these
        if getattr(report, key) is None:
            raise _unusable(file, key)
    for key in ("kid", "clip_score"):
        if (metric := getattr(report, key)) and "all" not in metric.groups:
            raise _unusable(file, f"{key}.groups.all")
    return report


def _unusable(file: Path, key: str) -> GlyphsafeError:
    return GlyphsafeError(f"{file} has no usable {key!r}: run `glyphsafe eval` again.")
