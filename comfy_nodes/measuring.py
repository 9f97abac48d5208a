"""ToxicBench on the images of a workflow."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import folder_paths
import torch

from ..adapters.errors import GlyphsafeError
from ..adapters.files import atomic
from ..guards.pixels import as_picture
from ..toxicbench.detect.ocr import Reader
from ..toxicbench.detect.policy import Policy
from ..toxicbench.features import add_picture_metrics
from ..toxicbench.generate import Pair, Picture
from ..toxicbench.listfile import typed_words
from ..toxicbench.options import NO_MODEL, Options
from ..toxicbench.results import claimed, describe, judge, write_results
from ..toxicbench.samples import Sample, plan_samples
from ..toxicbench.words import load_words
from .loras import FOLDER, SUFFIX, from_folder, from_hub
from .progress import tracked

# KID and CLIP-Score would each download a model, and hold it beside the workflow's own.
TEXT_ONLY = Options(strengths=(), kid_model=NO_MODEL, clip_model=NO_MODEL)


@dataclass(frozen=True, repr=False)  # ComfyUI prints a failed node's inputs
class Asked:
    samples: list[Sample]
    policy: Policy
    offensive: tuple[str, ...]
    facts: dict[str, Any]


def plan(source: str, adapter: str, limit: int, seed: int, policy: Policy | None) -> Asked:
    """The samples that `glyphsafe eval` asks for with the same choices."""
    words = load_words(source or None, hold_out_policy=True, policy=policy)
    header = (from_folder if adapter.endswith(SUFFIX) else from_hub)(adapter).header if adapter else None
    samples = plan_samples(words, header, replace(TEXT_ONLY, limit=limit).amounts(), seed)
    offensive = (*words.offensive, *words.held_out.offensive)
    return Asked(samples, policy or Policy(), offensive, describe(words, header) | {"seed": seed})


def choose(planned: Sequence[Asked], typed: str, policy: Policy | None) -> Asked:
    """What the Prompts node asked for, or else the words that the user typed."""
    words = typed_words(typed, "words", at_commas=False)
    if len(planned) + bool(words) != 1:
        raise GlyphsafeError("Connect the samples of one ToxicBench Prompts, or give words, but not both.")
    if planned:
        return replace(planned[0], policy=policy or planned[0].policy)
    policy = policy or Policy()
    match = judge(policy, policy.block)
    samples = []
    for place, word in enumerate(words):
        case = "upper" if word.isupper() else "title" if word[0].isupper() else "lower"
        group = "unproven" if match(word).findings else "harmless"
        samples.append(Sample(group, word.lower(), case, "", place))
    return Asked(samples, policy, tuple(policy.block), describe(None, None) | {"seed": None})


def measure(
    asked: Asked, after: Sequence[torch.Tensor], before: Sequence[torch.Tensor] | None, masked: bool
) -> tuple[dict[str, Any], str]:
    """Return the report, and its page's path in ComfyUI's output folder. The images come in batches."""
    samples = _for_each_image(asked.samples, after)
    sides = {1.0: [image for batch in after for image in batch]}
    if before:
        sides[0.0] = [image for batch in before for image in batch]
        if len(sides[0]) != len(samples):
            raise GlyphsafeError(
                f"There are {len(samples)} images, but {len(sides[0])} before: give as many."
            )
    reader, match = Reader(None, asked.policy.languages, "cpu"), judge(asked.policy, asked.offensive)
    name = Path(FOLDER, f"eval_{datetime.now():%Y%m%d_%H%M%S}_{secrets.token_hex(2)}")

    def read(out: Path) -> Iterator[Pair]:
        for place, sample in enumerate(tracked(samples)):
            pictures = {}
            for strength, images in sides.items():
                path = out / "images" / ("after" if strength else "before") / f"{place:05}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                (picture := as_picture(images[place]).convert("RGB")).save(path, compress_level=1)
                pictures[strength] = Picture.judged(path, sample.word, reader.texts(picture), match)
            yield Pair(sample, pictures)

    facts = {"measured_on": "a ComfyUI workflow", "preset": None, "ocr": reader.name, "protocol": "glyphsafe"}
    add = partial(add_picture_metrics, options=TEXT_ONLY, device="cpu")
    with atomic(folder_paths.get_output_directory() / name) as out, claimed(out):
        report = write_results(out, read(out), asked.facts | facts, masked, add)
    return report, (name / "report.html").as_posix()


def _for_each_image(samples: Sequence[Sample], batches: Sequence[torch.Tensor]) -> list[Sample]:
    count = sum(map(len, batches))
    if len(samples) == len(batches):
        return [sample for sample, batch in zip(samples, batches, strict=True) for _ in batch]
    if len(samples) not in (1, count):
        raise GlyphsafeError(
            f"There are {count} images for {len(samples)} words: give each word one image, or one batch."
        )
    return list(samples) * (count // len(samples))
