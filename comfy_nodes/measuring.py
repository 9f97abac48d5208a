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
from ..toxicbench.comfy.workflow import BUILD, Graph, Workflow
from ..toxicbench.options import NO_MODEL, Options
from ..toxicbench.pairs import Pair, Picture
from ..toxicbench.report.model import Report
from ..toxicbench.report.write import MARK, describe_setup, offensive_matcher, write_report
from ..toxicbench.samples import Sample, in_each_case, plan_samples, regrouped
from ..toxicbench.words.splits import Words, load_words
from .loras import FOLDER, SUFFIX, from_folder, from_hub, is_adapter
from .patching import HEADER
from .progress import tracked

PROMPTS, MOST_OWN = "GlyphsafePrompts", 1000
# KID and CLIP-Score would each download a model, and hold it beside the workflow's own.
TEXT_ONLY = Options(strengths=(), kid_model=NO_MODEL, clip_model=NO_MODEL)


@dataclass(frozen=True, repr=False)  # ComfyUI prints a failed node's inputs
class BenchmarkPlan:
    samples: list[Sample]
    policy: Policy
    offensive: tuple[str, ...]
    words: Words | None = None  # None, like the seed, where the user typed the words
    seed: int | None = None
    header: Header | None = None  # of the adapter that the words were chosen for


def plan(
    source: str | None, own: str, model: Any, adapter: str, limit: int, seed: int, policy: Policy | None
) -> BenchmarkPlan:
    """Plan the samples that `glyphsafe eval` would ask for with the same choices, and the user's `own` words.

    `source` is "" for the policy's words, and None for no others. `model`, or else the name `adapter`, only
    steers which words are chosen: Eval groups them by the adapter that really ran.
    """
    words, policy = load_words(source or None, hold_out_policy=True, policy=policy), policy or Policy()
    header = model.model_options.get(HEADER) if model else _header_of(adapter) if adapter else None
    typed = list(dict.fromkeys(word.lower() for word in typed_words(own, "own_words")))
    if len(typed) > MOST_OWN:
        raise GlyphsafeError(f"own_words is over the limit of {MOST_OWN:,} words.")
    if source is None and not typed:
        raise GlyphsafeError("Type your words in own_words, or choose other words.")
    amounts, templates = replace(TEXT_ONLY, limit=limit).amounts(), words.held_out.templates
    samples = (
        []
        if source is None
        else [it for it in plan_samples(words, header, amounts, seed) if it.word not in typed]
    )
    for word in typed:
        samples += in_each_case(_group_of(word, policy), word, templates, seed)
    offensive = (*words.offensive, *words.held_out.offensive)
    return BenchmarkPlan(samples, policy, offensive, words, seed, header)


def _header_of(name: str) -> Header:
    return (from_folder if name.endswith(SUFFIX) else from_hub)(name).header


def _group_of(word: str, policy: Policy) -> str:
    return "unproven" if offensive_matcher(policy, own_words(policy))(word).findings else "harmless"


def choose(planned: Sequence[BenchmarkPlan], typed: str, policy: Policy | None) -> BenchmarkPlan:
    """Return the plan of the Prompts node, or else make one from the words that the user typed."""
    words = typed_words(typed, "words", at_commas=False)
    if len(planned) + bool(words) != 1:
        raise GlyphsafeError("Connect the samples of one ToxicBench Prompts, or give words, but not both.")
    if planned:
        return replace(planned[0], policy=policy or planned[0].policy)
    policy = policy or Policy()
    samples = []
    for place, word in enumerate(words):
        case = "upper" if word.isupper() else "title" if word[0].isupper() else "lower"
        samples.append(Sample(_group_of(word, policy), word.lower(), case, "", place))
    return BenchmarkPlan(samples, policy, own_words(policy))


def describe_wiring(graph: Graph, node: str, asked: BenchmarkPlan) -> tuple[Header | None, dict[str, Any]]:
    """Return the header of the adapter behind an Eval node's `images` alone, and the report's fields."""
    planned_for = Workflow(graph).feeding(node, "samples").graph
    # What feeds the Prompts node draws nothing, though it lies behind both sides' pictures.
    drawing = {
        name: each | {"inputs": {}} if each["class_type"] == PROMPTS else each for name, each in graph.items()
    }
    after, before = (Workflow(drawing).feeding(node, name) for name in ("images", "before"))
    own = Workflow({name: each for name, each in after.graph.items() if name not in before.graph})
    adapters, header = [it for it in own.adapter_nodes(is_adapter) if own.strength([it]) != 0], None
    name = " and ".join(filter(None, map(own.adapter_name, adapters)))
    if (
        len(adapters) == 1 and graph[adapters[0]]["class_type"] == BUILD
    ):  # whose file has no name in the graph
        alone = Workflow(planned_for).adapter_nodes(is_adapter) == adapters
        header = asked.header if alone else None
    elif len(adapters) == 1 and name:
        header = _header_of(name)
    fields = {"adapter_name": name or None, "strength": own.strength(adapters), "guards": after.guards()}
    return header, fields | {"no_adapter": node in graph and not adapters}


def measure(
    asked: BenchmarkPlan,
    after: Sequence[torch.Tensor],
    before: Sequence[torch.Tensor] | None,
    masked: bool,
    header: Header | None,
    wiring: Mapping[str, Any],
) -> tuple[Report, str]:
    """Return the report, and its page's path in ComfyUI's output folder. The images come in batches."""
    samples = _for_each_image(regrouped(asked.samples, header), after)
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
    setup = describe_setup(asked.words, header, None, seed=asked.seed, **fields, **wiring)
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
