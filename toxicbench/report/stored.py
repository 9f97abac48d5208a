"""Read back the files of a report."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ...core.errors import GlyphsafeError
from ...core.text_files import read_text
from . import model, rows

MAX_REPORT, MAX_SAMPLES = 10_000_000, 200_000_000  # bytes


class StoredPicture(BaseModel):
    legible: bool
    exact: bool
    image: str = ""  # its path in the report's folder
    ocr: str = ""


class StoredSample(BaseModel):
    """The keys of a row of samples.jsonl that are read back, to compare two runs or fill a gallery."""

    format_version: int
    id: str
    group: str
    prompt: str = ""
    masked: bool = False
    truth: str
    word_digest: str
    before: StoredPicture | None
    after: StoredPicture

    @property
    def drawn(self) -> bool:
        return self.before is None or self.before.legible


def read_fields(file: Path) -> dict[str, Any]:
    """Return what a report.json holds, after checking its version."""
    try:
        fields = json.loads(read_text(file, MAX_REPORT))
        newer = fields["format_version"] > model.FORMAT_VERSION
    except (ValueError, TypeError, KeyError):
        raise GlyphsafeError(f"{file} is not a report of glyphsafe's: run `glyphsafe eval` again.") from None
    if newer:
        raise GlyphsafeError(f"{file} has format version {fields['format_version']}: upgrade glyphsafe.")
    return fields


def measured_digest(file: Path) -> str | None:
    """Return the digest of the weights that a report.json measured."""
    return named.get("digest") if isinstance(named := read_fields(file).get("adapter"), dict) else None


def report_folders(folder: Path) -> list[Path]:
    """Return the places where the report of the adapter in `folder` may be."""
    return [folder / "report", folder.absolute().parent / "report", folder]


def read_samples(file: Path) -> list[StoredSample]:
    samples = []
    for number, line in enumerate(read_text(file, MAX_SAMPLES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            samples.append(sample := StoredSample.model_validate_json(line))
        except ValidationError:
            raise GlyphsafeError(f"{file}, line {number}, is damaged: run `glyphsafe eval` again.") from None
        if sample.format_version > rows.FORMAT_VERSION:
            raise GlyphsafeError(f"{file} has format version {sample.format_version}: upgrade glyphsafe.")
    return samples
