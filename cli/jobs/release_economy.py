"""An `Economy` is a way to make a release quicker. A release takes the mildest that fits its hours."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...training.operations import Outline
from .release_folder import ReleaseFolder

BRIEF_TUNING = {"harmless_prompts": 18, "offensive_prompts": 6}


@dataclass(frozen=True)
class Economy:
    """Each number is a most, and the user's own flags and recipe override it."""

    size: int | None = None  # of a picture's side
    steps: int | None = None  # in sampling
    tokens: int | None = None  # to which a prompt is padded
    words: int | None = None  # of each group. With this, training and tuning are brief too.

    def applied(self, folder: ReleaseFolder) -> ReleaseFolder:
        base, outline, training = folder.base, Outline(folder.base), folder.training
        sampling: dict[str, int] = {}
        if self.size and base.family.resizes and self.size < min(outline.size):
            sampling |= {"height": self.size, "width": self.size}
        if self.steps and self.steps < outline.option("num_inference_steps"):
            sampling["num_inference_steps"] = self.steps
        if self.tokens and self.tokens < outline.tokens:
            sampling["max_sequence_length"] = self.tokens
        chosen, measuring = {**sampling, **folder.sampling}, folder.measuring
        if self.words:
            brief = {training.method.name: training.method.brief, "tune": BRIEF_TUNING}
            training = replace(training, changes=[brief, *training.changes])
            measuring = replace(
                measuring, limit=measuring.limit or min(self.words, measuring.amounts().words)
            )
        base = base.sampled(chosen)
        return replace(folder, base=base, training=training, measuring=measuring, sampling=chosen)


ECONOMIES = (
    Economy(768),
    Economy(512),
    Economy(512, 20, 256),
    Economy(512, 20, 256, 40),
    Economy(512, 16, 256, 30),
)


def choices(folder: ReleaseFolder) -> Iterator[ReleaseFolder]:
    """Yield the release as it was asked for, and then ever quicker ones, if its method has a brief form."""
    yield folder
    if folder.base.large and folder.training.method.brief:
        yield from (economy.applied(folder) for economy in ECONOMIES)


def savings(asked: ReleaseFolder, chosen: ReleaseFolder) -> list[str]:
    """Describe what `chosen` gives up."""
    forms = {
        "width": "{} px",
        "num_inference_steps": "{} steps",
        "max_sequence_length": "{} tokens to a prompt",
    }
    cut = {name: value for name, value in chosen.sampling.items() if name not in asked.sampling}
    said = [form.format(cut[name]) for name, form in forms.items() if name in cut]
    said += [f"{chosen.measuring.limit} words to a group"] * (chosen.measuring.limit != asked.measuring.limit)
    return said + ["a shorter training"] * (chosen.training != asked.training)
