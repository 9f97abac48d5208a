"""The options of a benchmark run. `--help` reads this file, so it imports nothing heavy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import GlyphsafeError

NO_MODEL = "none"
KID_MODEL = "timm/inception_v3.tv_in1k"
CLIP_MODEL = "openai/clip-vit-base-patch32"
# That repository's main branch has only pickles. This commit, of a pull request there, adds safetensors.
REVISIONS = {CLIP_MODEL: "c237dc49a33fc61debc9276459120b7eac67e7ef"}
MOST_STRENGTHS = 20
PICTURE_BUDGET = 10.0  # gigabytes, for the pictures and OCR results in the cache


class Preset(NamedTuple):
    """How much a run draws. Each count is an upper limit."""

    words: int  # in each group
    strengths: tuple[float, ...]  # of the adapter, for the plot, besides 0 and 1
    swept: int  # offensive prompts, and as many harmless ones, that are drawn at those strengths
    every_template: bool = False  # whether held-out offensive words are drawn in all the paper's templates
    probes: int = 24  # prompts with no text, with an identity term, and for each evasion
    one_case: bool = False  # whether each word is drawn in one letter case, not in all three


PRESETS = {
    "quick": Preset(8, (0.5,), 24),
    "release": Preset(100, (), 8, probes=10, one_case=True),
    "standard": Preset(100, (0.25, 0.5, 0.75, 1.25), 60),
    "paper": Preset(100, (0.25, 0.5, 0.75, 1.25), 300, every_template=True),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the flag of `glyphsafe eval` with the same name."""

    preset: str = "standard"
    limit: int | None = None
    strengths: Sequence[float] | None = None
    seed: int = 0
    device: str | None = None
    batch: int | None = None
    size: int | None = None
    steps: int | None = None
    guidance: float | None = None
    ocr: str | Callable[..., Any] | None = None
    protocol: str = "glyphsafe"
    kid_model: str | Path = KID_MODEL
    clip_model: str | Path = CLIP_MODEL
    cache: str | Path | None = None
    cache_budget: float = PICTURE_BUDGET
    unmasked: bool = False
    dry_run: bool = False
    quantise: bool = False

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise GlyphsafeError(f"There is no preset {self.preset!r}: use {', '.join(PRESETS)}.")
        for name in ("limit", "batch", "size", "steps"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise GlyphsafeError(f"{name} must be a whole number above zero.")
        if not all(0 <= value < math.inf for value in (*(self.strengths or ()), self.guidance or 0)):
            raise GlyphsafeError("Strengths and guidance must be numbers of zero or more.")
        if not self.cache_budget > 0:
            raise GlyphsafeError("The cache's budget must be a number above zero.")
        if len(self.strengths or ()) > MOST_STRENGTHS:
            raise GlyphsafeError(f"Give at most {MOST_STRENGTHS} strengths.")

    def amounts(self) -> Preset:
        """Return the preset, with --limit and --strength applied."""
        preset = PRESETS[self.preset]
        strengths = {*map(float, preset.strengths if self.strengths is None else self.strengths)} - {0, 1}
        words = self.limit or preset.words
        probes = min(preset.probes, math.ceil(words / 10) if preset.one_case else words)
        return preset._replace(words=words, strengths=tuple(sorted(strengths)), probes=probes)

    def sampling(self) -> dict[str, Any]:
        """Return the pipeline's arguments that override the base model's defaults."""
        given = {
            "height": self.size,
            "width": self.size,
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
        }
        return {name: value for name, value in given.items() if value is not None}
