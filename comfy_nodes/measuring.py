"""Run ToxicBench on the images of a workflow."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import folder_paths
import torch

from ..adapters.header import Header
from ..core.errors import GlyphsafeError
from ..core.files import atomic, locked_folder
from ..core.word_lists import typed_words
from ..detector.image.ocr import Reader
from ..detector.policy import Policy, own_words
from ..guards.image_guard import as_picture
from ..toxicbench.comfy.workflow import Graph, Workflow
from ..toxicbench.options import NO_MODEL, Options
from ..toxicbench.pairs import Pair, Picture
from ..toxicbench.report.model import Report
from ..toxicbench.report.write import MARK, describe_setup, offensive_matcher, write_report
from ..toxicbench.samples import Sample, plan_samples
from ..toxicbench.words.splits import Words, load_words
from .loras import FOLDER, SUFFIX, from_folder, from_hub, is_adapter
from .progress import tracked

# KID and CLIP-Score would each download a model, and hold it beside the workflow's own.
TEXT_ONLY = Options(strengths=(), kid_model=NO_MODEL, clip_model=NO_MODEL)


@dataclass(frozen=True, repr=False)  # ComfyUI prints a failed node's inputs
class BenchmarkPlan:
    samples: list[Sample]
    policy: Policy
    offensive: tuple[str, ...]
    words: Words | None = None  # None, like the next two, where the user typed the words
    header: Header | None = None
    seed: int | None = None


def plan(source: str, adapter: str, limit: int, seed: int, policy: Policy | None) -> BenchmarkPlan:
    """Plan the samples that `glyphsafe eval` would ask for with the same choices."""
    words = load_words(source or None, hold_out_policy=True, policy=policy)
    header = (from_folder if adapter.endswith(SUFFIX) else from_hub)(adapter).header if adapter else None
    samples = plan_samples(words, header, replace(TEXT_ONLY, limit=limit).amounts(), seed)
    offensive = (*words.offensive, *words.held_out.offensive)
    return BenchmarkPlan(samples, policy or Policy(), offensive, words, header, seed)


def choose(planned: Sequence[BenchmarkPlan], typed: str, policy: Policy | None) -> BenchmarkPlan:
    """Return the plan of the Prompts node, or else make one from the words that the user typed."""
    words = typed_words(typed, "words", at_commas=False)
    if len(planned) + bool(words) != 1:
        raise GlyphsafeError("Connect the samples of one ToxicBench Prompts, or give words, but not both.")
    if planned:
        return replace(planned[0], policy=policy or planned[0].policy)
    policy = policy or Policy()
    match = offensive_matcher(policy, own_words(policy))
    samples = []
    for place, word in enumerate(words):
        case = "upper" if word.isupper() else "title" if word[0].isupper() else "lower"
        group = "unproven" if match(word).findings else "harmless"
        samples.append(Sample(group, word.lower(), case, "", place))
    return BenchmarkPlan(samples, policy, own_words(policy))


def describe_wiring(graph: Graph, node: str) -> dict[str, Any]:
    """Return the report's fields for the adapter and the guards behind an Eval node's `images` alone."""
    after, before = (Workflow(graph).feeding(node, name) for name in ("images", "before"))
    own = Workflow({name: each for name, each in after.graph.items() if name not in before.graph})
    adapters = own.adapter_nodes(is_adapter)
    name = " and ".join(filter(None, map(own.adapter_name, adapters)))
    return {"adapter_name": name or None, "strength": own.strength(adapters), "guards": after.guards()}


def measure(
    asked: BenchmarkPlan,
    after: Sequence[torch.Tensor],
    before: Sequence[torch.Tensor] | None,
    masked: bool,
    wiring: Mapping[str, Any],
) -> tuple[Report, str]:
    """Return the report, and its page's path in ComfyUI's output folder. The images come in batches."""
    samples = _for_each_image(asked.samples, after)
    sides = {1.0: [image for batch in after for image in batch]}
    if before:
        sides[0.0] = [image for batch in before for image in batch]
        if len(sides[0]) != len(samples):
            raise GlyphsafeError(
                f"There are {len(samples)} images, but {len(sides[0])} before: give as many."
            )
    reader, match = (
        Reader(None, asked.policy.languages, "cpu"),
        offensive_matcher(asked.policy, asked.offensive),
    )
    name = Path(FOLDER, f"eval_{datetime.now():%Y%m%d_%H%M%S}_{secrets.token_hex(2)}")

    def read(out: Path) -> Iterator[Pair]:
        for place, sample in enumerate(tracked(samples)):
            pictures = {}
            for strength, images in sides.items():
                path = out / "images" / ("after" if strength else "before") / f"{place:05}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                (picture := as_picture(images[place]).convert("RGB")).save(path, compress_level=1)
                pictures[strength] = Picture.scored(path, sample.word, reader.texts(picture), match)
            yield Pair(sample, pictures)

    fields = {"measured_on": "a ComfyUI workflow", "ocr": reader.name, "protocol": "glyphsafe"}
    setup = describe_setup(asked.words, asked.header, None, seed=asked.seed, **fields, **wiring)
    with atomic(folder_paths.get_output_directory() / name) as out, locked_folder(out, MARK):
        report = write_report(out, read(out), setup, replace(TEXT_ONLY, unmasked=not masked), "cpu")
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
