"""A recipe is the settings of a training run: a table for each method, and the shared [run] and [tune]."""

from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from ...adapters.bases.base import Base
from ...core.errors import GlyphsafeError
from ...core.text_files import read_toml
from ..methods import METHODS
from .method import Count, Positive, Share

FORMAT_VERSION = 1
# Part of a recipe, as TOML gives it: for each table, some of its settings.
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


@dataclass(frozen=True)
class Recipe:
    run: RunSettings
    tune: TuneSettings
    methods: Mapping[str, Any]  # each method's settings, by its name


def load_recipe(base: Base, *changes: Tables) -> Recipe:
    """Return the base's own recipe, with each of `changes` on top of the last."""
    small = packaged_recipe("small") | {name: method.small for name, method in METHODS.items()}
    # The base was quantised, or not, when it was resolved, and an adapter's header must say what is true.
    return make_recipe(
        base.family.recipe if base.large else small, *changes, {"run": {"quantise": base.quantised}}
    )


def make_recipe(*changes: Tables) -> Recipe:
    """Return the defaults with `changes` on top, or name the first setting that is wrong."""
    types = {"run": RunSettings, **{_table(n): m.settings for n, m in METHODS.items()}, "tune": TuneSettings}
    merged: dict[str, dict[str, Any]] = {name: {} for name in types}
    for tables in (packaged_recipe("common"), *changes):
        for name, table in tables.items():
            settings = merged.setdefault(_table(name), {})
            if "layers" in table:  # layers that are named anew are meant for the base in hand
                settings.pop("layers_of", None)
            settings |= table
    strict = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
    try:
        checked: Any = TypeAdapter(strict(make_dataclass("Tables", types.items()))).validate_python(merged)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "unexpected_keyword_argument":
            raise GlyphsafeError(f"A recipe has no setting {name!r}: see docs/training.md.") from None
        raise GlyphsafeError(f"{name} is wrong: {fault['msg'].lower()}.") from None
    return Recipe(checked.run, checked.tune, {name: getattr(checked, _table(name)) for name in METHODS})


def read_recipe(path: Path) -> Tables:
    """Read a user's recipe, in any letter case."""
    given = read_toml(path, FORMAT_VERSION)
    if loose := [name for name, table in given.items() if not isinstance(table, dict)]:
        raise GlyphsafeError(
            f"{path} has {loose[0]!r} outside any table: put it under one, such as [refine]."
        )
    return {
        name: {
            key.lower(): value.lower() if isinstance(value, str) else value for key, value in table.items()
        }
        for name, table in given.items()
    }


def packaged_recipe(name: str) -> dict[str, Any]:
    """Return the tables of a file in recipes/."""
    contents = tomli.loads(files(__package__).joinpath(f"recipes/{name}.toml").read_text(encoding="utf-8"))
    return {key: table for key, table in contents.items() if isinstance(table, dict)}


def _table(method: str) -> str:
    return method.replace("-", "_")
