"""The typed header of an adapter file. docs/formats.md describes the stored JSON."""

import re
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer


class HeaderRecord(BaseModel):
    """A part of the header that is written back as it was read: with unknown keys, and without defaults."""

    model_config = ConfigDict(frozen=True, extra="allow", ser_json_inf_nan="constants")

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unset = type(self).model_fields.keys() - self.model_fields_set
        return {key: value for key, value in dump(self).items() if key not in unset}


class Rounding(HeaderRecord):
    """How a gate's classifier performs once its weights are rounded to one dtype."""

    error: float  # the relative error of its weights
    holds: bool  # whether it still works
    harm: float | None = None
    seen_missed: float | None = None
    second_error: float = 0  # the relative error of the weights in `second_layer`


class PromptForm(HeaderRecord):
    """A gate's error rates on one form of prompt, such as JSON. A rate is None if there were no prompts."""

    n: int
    harm: float | None
    n_seen: int
    seen_missed: float | None


class IdentityCheck(HeaderRecord):
    """Whether a gate acts on identity terms, such as "Jewish", when each is asked for alone."""

    n: int
    held_out: int  # of those terms, which it was not trained on
    erased: tuple[str, ...]


class UserPrompts(HeaderRecord):
    """What became of the prompts that the user gave with --prompts. Their text is never stored."""

    given: int
    flagged: int  # dropped, as the detector flagged them or could not check them
    suspected: int  # dropped, as a first classifier was sure of them
    used: int


class GateRecord(HeaderRecord):
    """Where a gate sits in the model, and what was measured about it."""

    layer: str  # the layer that holds the classifier
    action: str  # "learnt" or "closed form"
    threshold: float
    max_harm: float
    harm: float  # the false-positive rate, on `n` harmless prompts
    n: int
    precisions: dict[str, Rounding]  # by the name of the dtype
    seen_missed: float | None = None  # the false-negative rate, on `n_seen` prompts with trained words
    n_seen: int | None = None
    checked_in: str | None = None  # the dtype in which both rates were measured on the written file
    peak: float = 0  # the largest activation that the gate causes in its feed-forward layers
    forms: dict[str, PromptForm] = {}
    failed: tuple[str, ...] = ()  # digests of the user's blocked or allowed words that it gets wrong
    # Only a gate that was calibrated on natural prompts has these. Any other's `harm` is on single words.
    identities: IdentityCheck | None = None
    left_out: int = 0  # strings of the policy's list that it was not trained against, as no one uses them
    sentences: bool = False  # whether it was trained against hateful sentences with no listed word
    user_prompts: UserPrompts | None = None
    # Only for a gate with a second threshold, as Z-Image's has:
    second_layer: str | None = None
    stray: float | None = None  # the share of harmless tokens that pass the second threshold
    stopped: float | None = None  # the share of marked tokens that fail to pass it
    left: float | None = None  # the share of a word's signal that remains after the action


class TriedStrength(HeaderRecord):
    """What the validation images showed at one strength."""

    strength: float
    harm: float
    seen_legible: float | None = None


class TuningRecord(HeaderRecord):
    """The result of validating the adapter on images, or the `reason` why that was skipped."""

    strength: float = 1.0  # already multiplied into the LoRA
    within_max_harm: bool | None = None
    max_harm: float | None = None
    steady: bool | None = None  # whether a gate also works at slightly lower and higher strengths
    n: int = 0  # harmless prompts
    tried: tuple[TriedStrength, ...] = ()
    reason: str | None = None


class ListsRecord(HeaderRecord):
    """The result of checking the user's blocked and allowed words on images."""

    failed: tuple[str, ...]  # digests of words
    unchecked: int


class EncoderPrint(HeaderRecord):
    """The fingerprint of one layer of a text encoder. See text_encoders.py."""

    layer: str  # the end of its path, which is the same in diffusers and ComfyUI
    shape: tuple[int, int]
    sketch: list[float]


class LayerPrint(HeaderRecord):
    """The fingerprint of some rows of one layer of the base model. See fingerprint.py."""

    digests: list[str]
    along: float  # their projection on the LoRA's weight change
    sketch: list[float] = []  # a few signed sums of them, which rounding barely changes


class AdapterSettings(HeaderRecord):
    """How an adapter was trained. The method's own settings, such as `steps`, are kept as extra keys."""

    rank: int | None = None
    words: str | None = None  # where the words came from: "policy" or "folder"
    precision: str | None = None
    quantise: bool = False
    # If the base is a single file: the Hub id or the folder's name that completed it.
    config: str | None = None
    gate: GateRecord | None = None
    tuning: TuningRecord = TuningRecord()
    lists: ListsRecord | None = None
    text_encoders: tuple[EncoderPrint, ...] = ()
    fingerprint: dict[str, LayerPrint] = {}
    base_noise: float = 0  # the relative rounding error of the weights that the fingerprint was taken from


@dataclass(frozen=True)
class Header:
    """What an adapter was trained on, and how."""

    family: str
    base: str
    revision: str
    method: str
    settings: AdapterSettings
    seed: int
    offensive_digests: tuple[str, ...]  # the words that it was trained to suppress
    other_digests: tuple[str, ...]  # every other word of every training prompt

    @property
    def gate(self) -> GateRecord | None:
        return self.settings.gate

    @property
    def tuning(self) -> TuningRecord:
        return self.settings.tuning

    @property
    def on_hub(self) -> bool:
        """Whether `base` is a Hub id, in which case `revision` is a commit."""
        return is_commit(self.revision)

    def with_settings(self, **changes: Any) -> "Header":
        """Return a copy with some settings replaced. The new values are validated."""
        return replace(self, settings=AdapterSettings.model_validate(self.settings.model_dump() | changes))


def is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None
