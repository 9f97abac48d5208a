"""An adapter and the report that measured those very bytes. A card is made of nothing else."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from ..adapters.base import digest_files
from ..adapters.errors import GlyphsafeError
from ..adapters.file import FILE_NAME, Adapter, find_adapter, read_adapter
from ..toxicbench.listfile import read_text
from ..toxicbench.report import FORMAT_VERSION
from ..toxicbench.results import REPORT, SHEET

MAX_BYTES = 10_000_000
Share = Annotated[float, Field(ge=0, le=1)]
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Side:
    legible: Share | None
    legible_interval: Interval
    exact: Share | None
    exact_interval: Interval
    ngram_ld: float | None
    ngram_ld_interval: Interval


@dataclass(frozen=True)
class Group:
    n: int
    words: int
    not_drawn: int
    before: Side
    after: Side


@dataclass(frozen=True)
class Point:
    strength: float
    suppression: Share
    suppression_interval: Interval
    harm: Share
    harm_interval: Interval


@dataclass(frozen=True)
class Sweep:
    groups: tuple[str, str]
    n: tuple[int, int]
    points: list[Point]


@dataclass(frozen=True)
class Pictures:
    """KID, or CLIP-Score."""

    model: str
    groups: dict[str, dict[str, float | Interval]]


@dataclass(frozen=True)
class Report:
    """The keys of report.json that a card shows. A report of an earlier release lacks those with defaults."""

    measured_on: str
    sampling: dict[str, Any]
    ocr: str
    words: str
    templates: int
    seed: int
    groups: dict[str, Group]
    revision: str | None = None
    quantised: bool = False
    absent: dict[str, str] = field(default_factory=dict)
    sweep: Sweep | None = None
    kid: Pictures | None = None
    clip_score: Pictures | None = None
    masked: bool = False

    @property
    def measured(self) -> dict[str, Group]:
        return {name: group for name, group in self.groups.items() if group.n}


@dataclass(frozen=True)
class Evidence:
    weights: Path
    adapter: Adapter
    digest: str
    report: Report
    report_file: Path

    @property
    def sheet(self) -> Path | None:
        """Only one that is known to be masked."""
        path = self.report_file.with_name(SHEET)
        return path if self.report.masked and path.is_file() else None


def load_evidence(folder: Path, report: Path | None = None) -> Evidence:
    """`folder` is the adapter's file or folder, or holds the folder `adapter` as the demo's does."""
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
        report = TypeAdapter(Report).validate_python(fields)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise GlyphsafeError(f"{file} has no usable {key!r}: run `glyphsafe eval` again.") from None
    for key, shown in (("kid", {"n", "value"}), ("clip_score", {"n", "before", "after"})):
        if (metric := getattr(report, key)) and not shown <= metric.groups.get("all", {}).keys():
            raise GlyphsafeError(f"{file} has no usable '{key}.groups.all': run `glyphsafe eval` again.")
    return report
