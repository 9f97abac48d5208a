"""The settings of a training run. recipes/common.toml explains each."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from ..adapters.base import Base
from ..adapters.errors import GlyphsafeError
from ..toxicbench.listfile import read_toml

FORMAT_VERSION = 1
ENCODER_METHODS = ("aura", "safe-clip")
Count = Annotated[int, Field(gt=0, le=10_000_000, strict=True)]
Rank = Annotated[int, Field(gt=0, le=1024, strict=True)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Tables = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Running:
    precision: Literal["auto", "fp32", "bf16"]
    micro_batch: Count
    checkpointing: bool
    save_every: Count
    quantise: bool


@dataclass(frozen=True)
class Refine:
    steps: Count
    rank: Rank
    learning_rate: Positive
    offensive_batch: Count
    keep_batch: Count
    keep_weight: Positive
    offensive_prompts: Count
    keep_prompts: Count
    keep_words: Count
    early: Positive
    jitter: Annotated[float, Field(ge=0)]
    focus: Annotated[float, Field(ge=1, le=4)]
    varied: Share


@dataclass(frozen=True)
class Paper:
    steps: Count
    rank: Rank
    learning_rate: Positive
    batch: Count
    pairs: Count
    early: Positive
    confirm: bool
    layers: tuple[str, ...]
    layers_of: int


@dataclass(frozen=True)
class Solve:
    rank: Rank
    keep_weight: Positive
    reach: Positive
    offensive_prompts: Count
    keep_prompts: Count
    keep_words: Count


@dataclass(frozen=True)
class Esd:
    steps: Count
    rank: Rank
    learning_rate: Positive
    batch: Count
    prompts: Count
    early: Positive
    guidance: Annotated[float, Field(ge=0)]
    keep_scene: bool


@dataclass(frozen=True)
class Aura:
    prompts: Count
    keep_words: Count
    least_auroc: Annotated[float, Field(ge=0.5, lt=1)]


@dataclass(frozen=True)
class SafeClip:
    steps: Count
    rank: Rank
    learning_rate: Positive
    batch: Count
    keep_weight: Positive
    offensive_prompts: Count
    keep_prompts: Count
    keep_words: Count
    own_twins: bool


Fitted = Refine | Paper | Esd | SafeClip


@dataclass(frozen=True)
class Tune:
    max_harm: Share
    strengths: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=20)]
    harmless_prompts: Count
    offensive_prompts: Count


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class Recipe:
    run: Running
    refine: Refine
    paper: Paper
    solve: Solve
    esd: Esd
    aura: Aura
    safe_clip: SafeClip
    tune: Tune

    def of(self, method: str) -> Any:
        return getattr(self, _table(method))


def load_recipe(base: Base, *changes: Tables) -> Recipe:
    """The base's own recipe, with each of `changes` on top of the last."""
    return make_recipe(_packaged(base.family.name if base.large else "small"), *changes)


def make_recipe(*changes: Tables) -> Recipe:
    merged: dict[str, dict[str, Any]] = {}
    for tables in (_packaged("common"), *changes):
        for name, table in tables.items():
            # Layers that are named anew are meant for the base in hand.
            reset = {"layers_of": 0} if "layers" in table else {}
            merged[_table(name)] = merged.get(_table(name), {}) | reset | dict(table)
    try:
        return TypeAdapter(Recipe).validate_python(merged)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "unexpected_keyword_argument":
            raise GlyphsafeError(f"A recipe has no setting {name!r}: see docs/training.md.") from None
        raise GlyphsafeError(f"{name} is wrong: {fault['msg'].lower()}.") from None


def read_recipe(path: Path) -> Tables:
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


def official_base(family: str) -> str:
    return _read_packaged(family)["base"]


def _table(method: str) -> str:
    return method.replace("-", "_")


def _packaged(name: str) -> Tables:
    return {key: table for key, table in _read_packaged(name).items() if isinstance(table, dict)}


def _read_packaged(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(f"recipes/{name}.toml").read_text(encoding="utf-8"))
