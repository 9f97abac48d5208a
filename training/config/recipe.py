"""A recipe holds a run's settings, as TOML tables: [run], [tune], and one for each method."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, make_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from ...adapters.bases.base import Base
from ...core.errors import GlyphsafeError
from ...core.text_files import read_toml
from .method import Count, Method, Positive, Share

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A gate's default, in place of the one in common.toml.
GATE_MAX_HARM = 0.01
# Part of a recipe: some of the settings of some of its tables.
Tables = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class RunSettings:
    precision: Literal["auto", "fp32", "bf16"]
    micro_batch: Count
    checkpointing: bool
    save_every: Count
    quantise: bool


@dataclass(frozen=True)
class TuneSettings:
    max_harm: Share
    strengths: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=20)]
    harmless_prompts: Count
    offensive_prompts: Count

    @property
    def harmless_words(self) -> int:
        """Return how many words to hold out for validation. Each is used in three letter cases."""
        return -(-self.harmless_prompts // 3)


@dataclass(frozen=True)
class Recipe:
    run: RunSettings
    tune: TuneSettings
    settings: Any  # the method's own, or None if no method was given


def load_recipe(base: Base, *changes: Tables, method: Method | None = None) -> Recipe:
    """Return the defaults for this base and method, overridden by each of `changes` in turn."""
    defaults = [base.family.recipe if base.large else _packaged("small")]
    if method and not base.large:
        defaults.append({method.name: method.small})
    if method and method.is_gate:
        defaults.append({"tune": {"max_harm": GATE_MAX_HARM}})
    # The base is already quantised, or not, and the adapter's header must record which.
    return make_recipe(*defaults, *changes, {"run": {"quantise": base.quantised}}, method=method)


def make_recipe(*changes: Tables, method: Method | None = None) -> Recipe:
    """Return the common defaults with `changes` on top. The tables of other methods are not read."""
    types = {"run": RunSettings, "tune": TuneSettings} | ({method.name: method.settings} if method else {})
    merged: dict[str, dict[str, Any]] = {name: {} for name in types}
    for tables in (_packaged("common"), *changes):
        for name, settings in merged.items():
            if "layers" in tables.get(name, ()):  # a later choice of layers is meant for this very base
                settings.pop("layers_of", None)
            settings.update(tables.get(name, {}))
    checked = {name: _validated(name, types[name], settings) for name, settings in merged.items()}
    return Recipe(checked["run"], checked["tune"], checked[method.name] if method else None)


def _validated(name: str, kind: type, table: Mapping[str, Any]) -> Any:
    # A plain dataclass takes its validation rules from the one that holds it.
    strict = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
    holder: Any = TypeAdapter(strict(make_dataclass("Holder", [("table", kind)])))
    try:
        return holder.validate_python({"table": table}).table
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, (name, *fault["loc"][1:])))
        if fault["type"] == "unexpected_keyword_argument":
            raise GlyphsafeError(f"A recipe has no setting {key!r}: see docs/training.md.") from None
        raise GlyphsafeError(f"{key} is wrong: {fault['msg'].lower()}.") from None


def read_recipe(path: Path, methods: Iterable[Method]) -> Tables:
    """Read a user's recipe, in any letter case, and validate all of its tables."""
    known: dict[str, Method | None] = {"run": None, "tune": None, **{each.name: each for each in methods}}
    tables = {}
    for key, table in read_toml(path, FORMAT_VERSION).items():
        name = key if key in known else key.replace("_", "-")  # [safe_clip] means [safe-clip]
        if not isinstance(table, dict):
            raise GlyphsafeError(f"{path} has {name!r} outside any table: put it under one, such as [gate].")
        tables[name] = {
            setting.lower(): value.lower() if isinstance(value, str) else value
            for setting, value in table.items()
        }
    if tables.pop("solve", None) is not None:
        logger.warning(f"The [solve] table in {path} is ignored, because that method was removed.")
    for name in tables:
        if name not in known:
            raise GlyphsafeError(f"A recipe has no table {name!r}: use {', '.join(known)}.")
        make_recipe(tables, method=known[name])
    return tables


def _packaged(name: str) -> Tables:
    return tomli.loads(files(__package__).joinpath(f"recipes/{name}.toml").read_text(encoding="utf-8"))
