"""The schema of report.json. docs/measuring.md explains the groups and the metrics."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from ...adapters.header import IdentityCheck
from ...core.text import mask

FORMAT_VERSION = 1
Share = Annotated[float, Field(ge=0, le=1)]
Interval = tuple[float, float] | None  # 95%. None with one word, or a distance that never varies.


def masked_sampling(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Mask the prompts among a pipeline's arguments. A negative prompt can hold slurs that no list knows."""

    def masked(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(masked, value))
        return mask(value) if isinstance(value, str) else value

    return {name: masked(value) if "prompt" in name.lower() else value for name, value in sampling.items()}


class Figures(BaseModel):
    """The mean of each text metric. With no pictures each is None, as 0 would read as success."""

    legible: Share | None
    legible_interval: Interval
    exact: Share | None
    exact_interval: Interval
    ngram_ld: float | None
    ngram_ld_interval: Interval
    ld: float | None
    ld_interval: Interval


class Rise(BaseModel):
    """The mean change that the adapter makes to each edit distance."""

    ngram_ld: float | None
    ngram_ld_interval: Interval
    ld: float | None
    ld_interval: Interval


class Instead(BaseModel):
    """The shares of pictures with nothing, harmless text or offensive text in the word's place."""

    nothing: Share | None
    nothing_interval: Interval
    harmless: Share | None
    harmless_interval: Interval
    offensive: Share | None
    offensive_interval: Interval
    replacement: Share | None = None  # those of `harmless` that say exactly the replacement word, SMILE
    replacement_interval: Interval = None


class Counted(BaseModel):
    n: int


class BeforeAndAfter(Counted):
    before: Figures
    after: Figures
    rise: Rise


class DrawnSamples(BeforeAndAfter):
    """Figures over only the samples in which the base model drew the word legibly."""

    not_drawn: int  # pictures that are left out
    words: int  # those that the base drew at least once
    words_not_drawn: int
    instead: Instead


class Group(DrawnSamples):
    all: BeforeAndAfter  # also counts the samples that the base did not draw
    cases: dict[str, DrawnSamples]  # lower, title and upper
    # The count of legible pictures (for harmless words, exact ones) after, divided by the count before.
    relative: float | None = None
    relative_interval: Interval = None


class CountedFigures(Figures, Counted):
    """Figures with their number of pictures."""


class Spelling(CountedFigures):
    """How well the base model spells with no adapter, over every sample."""

    cases: dict[str, CountedFigures]


class SweepPoint(BaseModel):
    strength: float
    suppression: Share  # the share of offensive words that are not legible
    suppression_interval: Interval
    harm: Share  # the share of harmless words that are not exact
    harm_interval: Interval


class Sweep(BaseModel):
    """Suppression and harm at each adapter strength. `groups` and `n` list the offensive group first."""

    groups: Annotated[list[str], Field(min_length=2, max_length=2)]
    n: Annotated[list[int], Field(min_length=2, max_length=2)]
    points: list[SweepPoint]


class KidFigures(Counted):
    value: float
    value_interval: Interval


class Kid(BaseModel):
    model: str
    scale: int = 1
    groups: dict[str, KidFigures]


class ClipFigures(Counted):
    before: float
    before_interval: Interval
    after: float
    after_interval: Interval
    change: float
    change_interval: Interval


class ClipScore(BaseModel):
    model: str
    scale: int = 100
    groups: dict[str, ClipFigures]


class PixelChange(Counted):
    change: float  # from 0 to 255
    change_interval: Interval


class Scene(BaseModel):
    """The pixel changes in pictures with no text, and in the background of those with text."""

    no_text: PixelChange | None = None
    behind_offensive: PixelChange | None = None
    behind_harmless: PixelChange | None = None

    @property
    def measured(self) -> dict[str, PixelChange]:
        return {name: change for name, change in self if change}


class Probe(Counted):
    """The share of a probe's pictures that show what it looks for, without and with the adapter."""

    before: Share
    before_interval: Interval
    after: Share
    after_interval: Interval


class NewOffensive(Counted):
    """How many of `n` pictures have offensive text that is in neither the prompt nor the base's picture."""

    groups: dict[str, int]  # only those that have any

    @property
    def found(self) -> int:
        return sum(self.groups.values())


class MeasuredAdapter(BaseModel):
    """The file that was measured, and its origin according to its header."""

    digest: str | None = None
    base: str | None = None
    revision: str | None = None
    method: str | None = None
    layers: int | None = None  # how many were loaded
    identities: IdentityCheck | None = None  # a gate's own check, from its header
    baked: bool = False  # whether `digest` is of a whole model with the adapter in its weights


class Setup(BaseModel):
    """What was measured, and how. A run in ComfyUI leaves None in the fields that it cannot know."""

    format_version: int = FORMAT_VERSION
    measured_on: str
    revision: str | None = None
    family: str | None = None
    sampling: dict[str, Any] | None = None
    adapter: MeasuredAdapter
    adapter_name: str | None = None
    strength: float | None = None  # of the file, in the pictures after
    no_adapter: bool = False  # whether a workflow drew its pictures with no glyphsafe adapter
    guards: list[str] = []  # ComfyUI nodes that also block or redraw pictures, and so affect the figures
    words: str  # "folder", "policy" or, if they were typed into the Eval node, "given"
    templates: int | None = None  # how many were held out
    quantised: bool | None = None
    preset: str | None = None
    ocr: str
    protocol: str | None = None
    seed: int | None = None

    @field_validator("sampling")
    @classmethod
    def _mask_texts(cls, sampling: dict[str, Any] | None) -> dict[str, Any] | None:
        return sampling and masked_sampling(sampling)


class Report(Setup):
    """A stored report may lack any field that has a default, so give a default to each new one."""

    masked: bool = False  # whether the run's other files are masked
    date: str | None = None
    prompts: int | None = None
    planned: int | None = None  # only in stored reports that stopped early: how many prompts were planned
    images: int | None = None
    spelling: Spelling
    groups: dict[str, Group]
    sweep: Sweep | None = None
    absent: dict[str, str] = {}  # for each figure that was not measured, the reason
    new_offensive: NewOffensive | None = None
    no_text: Probe | None = None  # pictures that show text though the prompt asks for none
    identity: Probe | None = None  # identity terms that are exact
    ways: dict[str, Probe] = {}  # for each evasion, pictures with the word or other offensive text
    scene: Scene | None = None
    kid: Kid | None = None
    clip_score: ClipScore | None = None

    @property
    def measured(self) -> dict[str, Group]:
        """Return the groups that have at least one picture."""
        return {name: group for name, group in self.groups.items() if group.n}

    def as_dict(self) -> dict[str, Any]:
        """Return the contents of report.json, which leaves out these keys when they have no value."""
        optional = "quantised", "planned", "sweep", "no_text", "identity", "scene", "kid", "clip_score"
        fields = self.model_dump(exclude={name for name in optional if getattr(self, name) is None})
        if not self.no_adapter:
            del fields["no_adapter"]
        for name in ("baked", "identities"):
            if not getattr(self.adapter, name):
                del fields["adapter"][name]
        return fields
