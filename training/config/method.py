"""A `Method` is the record of one way to make an adapter. methods/ has a file for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

if TYPE_CHECKING:
    from ...adapters.adapter_file import Layers
    from ...adapters.encoder_edit import EncoderEdit
    from ...adapters.family import Family
    from ..effort import Effort, Prices
    from ..engine.job import Job
    from ..engine.memory import Footprint

# The types of settings. A recipe is checked against them.
Count = Annotated[int, Field(gt=0, le=10_000_000, strict=True)]
Rank = Annotated[int, Field(gt=0, le=1024, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str  # as in --method, a recipe's table and an adapter's header
    title: str  # as in a comparison's table
    help: str  # one sentence, for --help
    order: int = 100  # its place in lists
    settings: type  # a frozen dataclass, whose defaults suit a full-size base
    small: Mapping[str, Any] = field(default_factory=dict)  # the settings that differ on a small base
    brief: Mapping[str, Any] = field(default_factory=dict)  # and in a release that is short of time
    train: Callable[[Job, Any], Layers | EncoderEdit]  # takes the job and the settings
    changes: Literal["denoiser", "text encoder"] = "denoiser"
    loads_denoiser: bool = True  # if not, it takes no --layers, and is tuned only on request
    # Whether it loads so little of this family's denoiser that a full-size base is meant for a laptop.
    # It then runs in bf16, and is tuned only where the whole denoiser fits on a GPU.
    text_only: Callable[[Family], bool] = lambda family: False
    releasable: bool = False  # whether `glyphsafe release` offers it
    prefers_bf16: bool = False  # whether a full-size base runs in bf16 by default, even on a CPU
    # Whether it sets a threshold of its own to --max-harm. Its strength is then checked, but stays 1.
    calibrated: bool = False
    max_harm: float | None = None  # its default, if that is not common.toml's
    unfit: Callable[[Family], str | None] = lambda family: None  # why it cannot serve a family
    drawback: Callable[[Family], str | None] = lambda family: None  # why it serves one only on request
    needs_ocr: Callable[[Any], bool] = lambda settings: False
    effort: Callable[[Prices, Any], Effort] | None = None  # for the estimate of its time and its cache
    # The bytes that its stages need. By default it is taken to train a LoRA on the denoiser's text layers.
    memory: Callable[[Footprint, Any], dict[str, float]] = lambda base, settings: {
        "training": base.denoiser_training(settings.rank)
    }
