"""A `BakeRecord` says what was baked into a model. docs/formats.md describes it."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from ...core.errors import GlyphsafeError
from ..families import FAMILIES
from ..family import Family
from ..header import Header, is_commit
from ..networks import encoder_of, encoders_of
from ..tensor_files import read_metadata

FORMAT_VERSION = 1
RECORD = "glyphsafe.json"
METADATA_KEY = "glyphsafe_baked"  # in a single file, which holds its whole record
# In a denoiser's config.json, which holds the record's `mark`. diffusers keeps a key with an underscore
# through loading and saving, and does not warn of it.
CONFIG_KEY = "_glyphsafe_baked"
MARKED = 2  # the number of layers in that mark


class Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class BakedLayer(BaseModel):
    """Digests of a layer's weight, at each precision in which it may be loaded."""

    before: list[str]  # only for a marked layer
    after: list[str]


class BakeRecord(Versioned):
    base: str  # the model that was baked, which may not be the one that the adapter was trained on
    revision: str
    file: str | None = Field(None, pattern=r"^[^/\\]+\.safetensors$")  # if the model is a single file
    config: str | None = None  # the Hub id or the folder's name that completed that file
    adapter: str  # its file's digest
    header: Header
    layers: dict[str, BakedLayer] = Field(min_length=1)
    dtypes: list[str]  # of the stored weights
    surviving: float  # the smallest fraction of the adapter's change that survived rounding in any layer
    precisions: dict[str, bool]  # for each dtype, whether the adapter survives loading the model in it

    @property
    def family(self) -> Family:
        return FAMILIES[self.header.family]

    @property
    def in_encoder(self) -> bool:
        return bool(encoders_of(self.layers))

    @property
    def on_hub(self) -> bool:
        return is_commit(self.revision)

    @property
    def mark(self) -> dict[str, list[str]]:
        """Return the digests of a few of the denoiser's baked layers, and of any in a text encoder."""
        paths = *marked(self.layers), *filter(encoder_of, self.layers)
        return {path: self.layers[path].after for path in paths}

    def as_bytes(self) -> bytes:
        """Return the contents of RECORD."""
        return f"{self.model_dump_json(indent=2, exclude=None if self.config else {'config'})}\n".encode()


def marked(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not encoder_of(path)][:MARKED]


def parse_record(text: str, source: Path) -> BakeRecord:
    try:
        if (version := Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
            raise GlyphsafeError(f"{source} has format version {version}: upgrade glyphsafe to read it.")
        record = BakeRecord.model_validate_json(text)
    except ValidationError:
        raise GlyphsafeError(f"{source} has a damaged bake record: bake it again.") from None
    if record.header.family not in FAMILIES:
        raise GlyphsafeError(
            f"{source} is of the unknown family {record.header.family!r}: upgrade glyphsafe."
        )
    return record


def record_in_file(path: Path) -> BakeRecord | None:
    text = read_metadata(path).get(METADATA_KEY)
    return parse_record(text, path) if text else None
