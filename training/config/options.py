"""These classes group a training run's options, so that they are handed on together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ...adapters.bases.base import Base
from ...core.errors import GlyphsafeError
from ..methods import DEFAULT_METHOD, FALLBACK_METHOD, METHODS
from .method import Method
from .recipe import Recipe, Tables, load_recipe, make_recipe, read_recipe

CACHE_BUDGET = 40.0  # gigabytes


@dataclass(frozen=True)
class RunOptions:
    """Any run that loads a base has these options."""

    seed: int = 0
    device: str | None = None
    cache: str | Path | None = None
    cache_budget: float = CACHE_BUDGET

    def __post_init__(self) -> None:
        if not self.cache_budget > 0:
            raise GlyphsafeError("The cache's budget must be a number above zero.")


@dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    """These are a user's recipe file, and the flags that override it."""

    recipe: str | Path | None = None
    precision: str | None = None
    micro_batch: int | None = None
    quantise: bool = False
    max_harm: float | None = None
    steps: int | None = None
    rank: int | None = None
    learning_rate: float | None = None
    unconfirmed_pairs: bool = False

    def default_method(self) -> Method:
        """Return the default method, or the fallback if these settings were written for that."""
        tables = read_recipe(Path(self.recipe)) if self.recipe else {}
        flagged = _given(steps=self.steps, rank=self.rank, learning_rate=self.learning_rate)
        meant = DEFAULT_METHOD not in tables and (flagged or FALLBACK_METHOD in tables)
        return METHODS[FALLBACK_METHOD if meant else DEFAULT_METHOD]

    def changes(self, method: Method) -> list[Tables]:
        """Return the file's tables and then the flags', after checking both."""
        confirm = False if self.unconfirmed_pairs else None
        own = _given(steps=self.steps, rank=self.rank, learning_rate=self.learning_rate, confirm=confirm)
        if useless := own.keys() - {setting.name for setting in fields(method.settings)}:
            flag = min(useless).replace("confirm", "unconfirmed_pairs").replace("_", "-")
            raise GlyphsafeError(f"--method {method.name} has no use for --{flag}: leave it out.")
        run = _given(precision=self.precision, micro_batch=self.micro_batch, quantise=self.quantise or None)
        flags: Tables = {method.name: own, "run": run, "tune": _given(max_harm=self.max_harm)}
        changes = [read_recipe(Path(self.recipe)), flags] if self.recipe else [flags]
        make_recipe(*changes)
        return changes


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """This holds all that `train_adapter` needs besides the base, the words and the folder."""

    method: Method = METHODS[DEFAULT_METHOD]
    named: bool = True  # whether the user named the method
    changes: Sequence[Tables] = ()  # to the base's own recipe
    run: RunOptions = field(default_factory=RunOptions)
    tune: bool | None = None  # None to tune if the method loads the denoiser and OCR is installed
    layers: Path | None = None  # a file that `localize` wrote
    masked: bool = True
    dry_run: bool = False

    @property
    def quantise(self) -> bool:
        """Tell whether the base is to be quantised. Pass this to `find_base`."""
        return make_recipe(*self.changes).run.quantise

    def recipe(self, base: Base) -> Recipe:
        changes = [{"tune": _given(max_harm=self.method.max_harm)}, *self.changes]
        recipe = load_recipe(base, *changes)
        frugal = self.method.prefers_bf16 or self.method.text_only(base.family)
        if frugal and base.large and recipe.run.precision == "auto":
            return load_recipe(base, *changes, {"run": {"precision": "bf16"}})
        return recipe

    def settings(self, base: Base) -> Any:
        """Return the method's own settings."""
        return self.recipe(base).methods[self.method.name]

    def suited(self, base: Base, begun: bool) -> tuple["TrainingOptions", str | None]:
        """Return the options with the method that will run, and a sentence that says why, if one is due.

        `begun` is whether the output folder holds a run of the fallback, which a default must not abandon.
        """
        fallback = METHODS[FALLBACK_METHOD]
        if reason := self.method.unfit(base.family):
            why = f"{reason}, which {self.method.name} needs"
        elif self.named:
            return self, None
        elif self.method is fallback:
            why = f"the settings given are its own. For the default, add --method {DEFAULT_METHOD}"
        elif reason := self.method.drawback(base.family):
            why = f"{reason}. For one all the same, add --method {DEFAULT_METHOD}"
        elif begun:
            why = f"--out holds a run of it. To start anew, add --method {DEFAULT_METHOD}"
        else:
            return self, None
        return replace(self, method=fallback, named=True), f"Using {fallback.name}, as {why}."


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
