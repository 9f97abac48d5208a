"""`Method` describes one way to make an adapter. Each file in methods/ defines one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter

if TYPE_CHECKING:
    from ...adapters.adapter_file import Layers
    from ...adapters.encoder_edit import EncoderEdit
    from ...adapters.family import Family

# Types for the fields of a method's settings. A recipe is validated against them.
Count = Annotated[int, Field(gt=0, le=10_000_000, strict=True)]
Whole = Annotated[int, Field(ge=0, le=10_000_000)]
Rank = Annotated[int, Field(gt=0, le=1024, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Needs(NamedTuple):
    """The estimated resources of a training run, in bytes."""

    memory: dict[str, float]  # the peak of each stage, by the stage's name
    cache: float = math.inf  # on disk. Infinity stands for the whole of --cache-budget.


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str  # in --method, in a recipe and in an adapter's header
    title: str  # in the tables of `glyphsafe compare`
    settings: type  # a frozen dataclass, whose defaults suit a full-size base
    train: Callable[..., "Layers | EncoderEdit"]  # takes a `Job` and the settings
    small: Mapping[str, Any] = field(default_factory=dict)  # the defaults that differ on a small base
    changes: Literal["denoiser", "text encoder"] = "denoiser"
    # A gate chooses its own layers and calibrates its own threshold, so its strength is never tuned.
    is_gate: bool = False
    unfit: Callable[["Family"], str | None] = lambda family: None  # why it does not support a family
    # Takes a `Footprint` and the settings. The default is for a LoRA on the denoiser's text layers.
    needs: Callable[..., Needs] = lambda footprint, settings: Needs(
        {"training": footprint.denoiser_training(settings.rank)}
    )

    def loads_denoiser(self, family: "Family") -> bool:
        """Tell whether training loads the whole denoiser. A gate needs only the text blocks, if any exist."""
        return self.changes == "denoiser" and not (self.is_gate and family.text_blocks)


def as_table(settings: Any) -> dict[str, Any]:
    """Return a method's settings under the keys that recipes, headers and digests store."""
    return TypeAdapter(type(settings)).dump_python(settings, by_alias=True)
