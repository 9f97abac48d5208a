"""A `Baked` is a model on disk that `glyphsafe bake` wrote."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from ...core.digests import digest_files
from ...core.errors import GlyphsafeError
from ...core.text_files import MAX_JSON_BYTES, read_json_object, read_text
from ..bases.base import SAMPLING_FILE, Base
from ..bases.locate import index_in
from ..fingerprint import loaded_weight, weight_digest
from ..model import Model
from .record import RECORD, BakeRecord, marked, parse_record, record_in_file

LEGAL = re.compile(r"(LICEN[CS]E|NOTICE)[\w.-]*", re.IGNORECASE)
# Weights in any other format would still be the base's, so they are no part of a baked model.
PART = re.compile(r"(?!\.)(?!.*\.bin\.index).+\.(safetensors|json|txt|model|jinja|tiktoken)")


@dataclass(frozen=True)
class Baked:
    source: Path  # a diffusers folder, or a single file
    record: BakeRecord

    @property
    def folder(self) -> Path:
        return self.source.parent if self.record.file else self.source

    @cached_property
    def files(self) -> dict[str, Path]:
        """Return its model files and its record, by their names in a repository."""
        if self.record.file:
            return {self.record.file: self.source}
        return pipeline_files(self.source) | {RECORD: self.source / RECORD}

    @cached_property
    def digest(self) -> str:
        return digest_files(path for _, path in sorted(self.files.items()))

    def check_origin(self, base: Base) -> None:
        """Raise unless this was baked from `base`, judging by the record's marked layers."""
        record = self.record
        if base.family is not record.family or any(
            weight_digest(weight) not in record.layers[path].before
            for path, weight in base.layer_weights(marked(record.layers)).items()
        ):
            raise GlyphsafeError(f"{self.source} was baked from {record.base!r}, and not from {base.name}.")

    def check_files(self, found: Base) -> None:
        """Load `found`, which is this model, without quantisation, and run `check_loaded` on it."""
        dtype = torch.bfloat16 if self.record.precisions.get("bfloat16") else torch.float32
        self.check_loaded(replace(found, quantised=False).load(dtype=dtype))

    def check_loaded(self, model: Model) -> None:
        """Raise unless every baked layer of the loaded model is as the record says."""
        networks = model.networks(self.record.layers)
        for path, layer in self.record.layers.items():
            weight = loaded_weight(networks.get_submodule(path))
            if weight is None or weight_digest(weight) not in layer.after:
                raise GlyphsafeError(
                    f"{self.source} does not contain its adapter in {path!r}: bake it again."
                )


def find_baked(name: str | Path) -> Baked | None:
    """Return the baked model in a folder or a file, or None if `name` is anything else."""
    path = Path(name).expanduser()
    if (path / RECORD).is_file():
        record = parse_record(read_text(path / RECORD, MAX_JSON_BYTES), path / RECORD)
        return Baked(path / record.file if record.file else path, record)
    if path.is_file() and path.suffix == ".safetensors" and (found := record_in_file(path)):
        return Baked(path, found)
    return None


def pipeline_files(folder: Path) -> dict[str, Path]:
    """Return the files of a diffusers pipeline, by their paths within its folder."""
    index = read_json_object(index_in(folder))
    parts = (name for name, entry in index.items() if name.isidentifier() and isinstance(entry, list))
    files = [file for name in parts for file in (folder / name).rglob("*") if PART.fullmatch(file.name)]
    files += [folder / name for name in (index_in(folder).name, SAMPLING_FILE)]
    return {file.relative_to(folder).as_posix(): file for file in sorted(files) if file.is_file()}


def legal_files_in(folder: Path) -> dict[str, Path]:
    return {file.name: file for file in folder.iterdir() if LEGAL.fullmatch(file.name) and file.is_file()}
