"""The options of a training run, grouped so that they can be passed on together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...adapters.bases.base import Base
from ...core.errors import GlyphsafeError
from .method import Method
from .recipe import Recipe, Tables, load_recipe, make_recipe, read_recipe

CACHE_BUDGET = 40.0  # gigabytes


@dataclass(frozen=True)
class RunOptions:
    """The options of any run that loads a base."""

    seed: int = 0
    device: str | None = None
    cache: str | Path | None = None
    cache_budget: float = CACHE_BUDGET

    def __post_init__(self) -> None:
        if not self.cache_budget > 0:
            raise GlyphsafeError("--cache-budget must be a number above zero.")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """All that `train_adapter` needs besides the base, the words and the output folder."""

    method: Method
    changes: Sequence[Tables] = ()  # to the default recipe, in order
    run: RunOptions = field(default_factory=RunOptions)
    tune: bool | None = None  # whether to validate on images. None means wherever that is possible.
    layers: Path | None = None  # a file that `localize` wrote
    prompts: tuple[str, ...] = field(default=(), repr=False)  # the user's own, for a gate
    masked: bool = True
    dry_run: bool = False

    @property
    def quantise(self) -> bool:
        """Tell whether to load the base in 8 bits. Pass this to `find_base`."""
        return make_recipe(*self.changes).run.quantise

    def recipe(self, base: Base) -> Recipe:
        recipe = load_recipe(base, *self.changes, method=self.method)
        # A gate that needs only the text blocks is meant to fit on a laptop, so it uses bf16 on a CPU too.
        if self.method.is_gate and base.family.text_blocks and base.large and recipe.run.precision == "auto":
            return load_recipe(base, *self.changes, {"run": {"precision": "bf16"}}, method=self.method)
        return recipe


def recipe_changes(
    methods: Iterable[Method],
    recipe: str | Path | None,
    precision: str | None,
    micro_batch: int | None,
    quantise: bool,
    max_harm: float | None,
) -> list[Tables]:
    """Validate and return the user's recipe file, and then the flags that all methods share."""
    run = given(precision=precision, micro_batch=micro_batch, quantise=quantise or None)
    flags = {"run": run, "tune": given(max_harm=max_harm)}
    make_recipe(flags)
    return [read_recipe(Path(recipe), methods), flags] if recipe else [flags]


def given(**values: Any) -> dict[str, Any]:
    """Return the arguments that are not None."""
    return {name: value for name, value in values.items() if value is not None}
