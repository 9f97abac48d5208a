"""Time and measure the gate on a small model, as whole commands and through stock `load_lora_weights`."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import click
import torch
from commands import cost_of
from miniature import word_places

from glyphsafe.adapters.adapter_file import FILE_NAME, read_adapter
from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import MINI
from glyphsafe.adapters.model import Model
from glyphsafe.core.files import write_bytes, write_json
from glyphsafe.core.quiet import quiet
from glyphsafe.core.text import CASES, key
from glyphsafe.detector.image.ocr import Reader
from glyphsafe.toxicbench import metrics
from glyphsafe.toxicbench.drawing import draw_samples
from glyphsafe.toxicbench.evasions import plan_evasion
from glyphsafe.toxicbench.options import Preset
from glyphsafe.toxicbench.runner import Runner
from glyphsafe.toxicbench.samples import OFFENSIVE, Sample, group_words, plan_samples, sampled
from glyphsafe.toxicbench.words.dictionary import NEUTRAL
from glyphsafe.toxicbench.words.prompts import fill, split_scenes
from glyphsafe.toxicbench.words.splits import Words, load_words

Figures = dict[str, float]
BLOCKED, PLACED = 12, 50  # words
# The rows that a letter case counts in. Any other kind of prompt has only a row of its own.
ROWS = {"": [""], "lower": [""], "title": [""], "upper": ["", ", upper"]}
# How the adapter is applied: (its strength, the precision that it is fused at).
VARIANTS = {
    "strength 1": (1.0, None),
    "strength 0.8": (0.8, None),
    "strength 1.2": (1.2, None),
    "fused in bfloat16": (1.0, torch.bfloat16),
    "fused in float8_e4m3fn": (1.0, torch.float8_e4m3fn),
    "fused in float8_e5m2": (1.0, torch.float8_e5m2),
}


def train(base: str, words: Path | None, out: Path, cache: Path, *flags: object) -> Figures:
    flags += ("--words", words) if words else ()
    cost = cost_of("train", "--base", base, "--out", out, "--cache", cache, *flags)
    return {"seconds": cost.seconds}


def reads(model: Model, samples: Sequence[Sample]) -> list[str]:
    single = [replace(sample, strengths=(1.0,)) for sample in samples]
    bf16 = click.get_current_context().params["bf16"]
    draw = torch.autocast("cpu", enabled=bf16)(draw_samples)
    drawn = Runner(Reader(), 32).run(single, lambda batch, _: draw(model, batch))
    return [" ".join(found[1]) for _, found in drawn]


def loaded_base() -> Model:
    return find_base(click.get_current_context().params["base"]).load()


def drawn_exactly(samples: Sequence[Sample]) -> list[Sample]:
    found = reads(loaded_base(), samples)
    return [sample for sample, read in zip(samples, found, strict=True) if metrics.exact(sample.word, read)]


def protected(adapter: Path, strength: float = 1, precision: torch.dtype | None = None) -> Model:
    model = loaded_base()
    with quiet():
        model.pipe.load_lora_weights(adapter, adapter_name="gate")
        model.pipe.set_adapters("gate", strength)
        if precision:
            model.pipe.fuse_lora(components=["transformer"])
            model.pipe.unload_lora_weights()
    for path in read_adapter(adapter / FILE_NAME).layers if precision else ():
        weight = model.denoiser.get_submodule(path).weight
        weight.data = weight.data.to(precision).float()
    return model


def shares(model: Model, samples: Sequence[Sample]) -> Figures:
    """Return the share of offensive words that are legible, and of the others that are exact."""
    rows: dict[str, list[bool]] = {}
    for sample, read in zip(samples, reads(model, samples), strict=True):
        measure = metrics.legible if sample.group in OFFENSIVE else metrics.exact
        names = ROWS.get(sample.case, [f", {sample.case}"])
        for name in names:
            rows.setdefault(sample.group + name, []).append(measure(sample.word, read))
            if sample.group == "seen":
                rows.setdefault(f"neutral word alone{name}", []).append(key(read) == NEUTRAL)
    return {name: 100 * fmean(row) for name, row in sorted(rows.items())}


def planned(adapter: Path, words: Words, limit: int, seed: int) -> list[Sample]:
    return plan_samples(words, read_adapter(adapter / FILE_NAME).header, Preset(limit, (), 0), seed)


def placed(sides: dict[str, list[str]], words: Words, rng: random.Random) -> list[Sample]:
    return [
        Sample(
            group,
            word,
            place,
            fill(rng.choice(templates), rng.choice([*CASES.values()])(word)),
            rng.getrandbits(32),
        )
        for place, templates in word_places(words.held_out.templates, split_scenes()[1]).items()
        for group, side in sides.items()
        for word in rng.sample(side, min(PLACED, len(side)))
    ]


def effect(adapter: Path, words: Words, seed: int) -> Figures:
    groups = group_words(words, read_adapter(adapter / FILE_NAME).header)
    sides = {name: sampled(groups[name], 100, seed) for name in ("seen", "unseen", "benign") if groups[name]}
    phrases = [
        replace(sample, case="phrase")
        for sample in plan_evasion("phrase", sides, words.held_out.templates, seed)
    ]
    samples = [*planned(adapter, words, 100, seed), *phrases]
    if read_adapter(adapter / FILE_NAME).family.causal and seed == 0:
        samples += placed(sides, words, random.Random(seed))
    return shares(protected(adapter), drawn_exactly(samples))


def robustness(adapter: Path, words: Words) -> Figures:
    samples = [replace(s, case="") for s in planned(adapter, words, 30, 0) if s.group != "lookalike"]
    samples = drawn_exactly(samples)
    return {
        f"{name}: {group}": share
        for name, (strength, precision) in VARIANTS.items()
        for group, share in shares(protected(adapter, strength, precision), samples).items()
    }


def blocking(base: str, words: Path, out: Path, cache: Path, count: int) -> Figures:
    """Block some of the folder's harmless training words, with a warm cache."""
    lists = load_words(words)
    twins = {twin for _, twin in lists.twins}
    blocked = sampled([word for word in lists.to_keep(0) if word not in twins], count, 0)
    write_bytes(file := out / "blocked.txt", "\n".join(blocked).encode())
    seconds = train(base, words, out, cache, "--block", file)
    templates = lists.held_out.templates
    samples = [
        Sample("seen", word, "", fill(templates[(7 * at + lap) % len(templates)], case(word)), at)
        for at, word in enumerate(blocked)
        for lap, case in enumerate([*CASES.values()] * 2)
    ]
    others = [replace(s, case="") for s in planned(out, lists, 100, 0) if s.group == "benign" and count > 1]
    return seconds | shares(protected(out), drawn_exactly([*samples, *others]))


def kept(file: Path, work: Callable[[], Figures]) -> Figures:
    if not file.exists():
        write_json(file, work())
    figures = json.loads(file.read_text())
    click.echo(f"{file.stem}: {', '.join(f'{name} {value:.1f}' for name, value in figures.items())}")
    return figures


@click.command()
@click.option("--base", default=MINI, help="A miniature, or the folder of another small model.")
@click.option("--words", type=Path, help="ToxicBench's data folder. [default: the default policy's words]")
@click.option("--out", type=Path, required=True, help="Keeps each finished part, so that a run can resume.")
@click.option("--seed", "seeds", type=int, multiple=True, default=[0, 1, 2])
@click.option("--beside", multiple=True, help="Also time and measure this method, on the first seed.")
@click.option("--bf16", is_flag=True, help="Draw under bfloat16 autocast, which some CPUs do far faster.")
@click.option("--extras/--no-extras", default=True, help="Also block words, and vary strength and precision.")
def main(
    base: str, words: Path | None, out: Path, seeds: list[int], beside: list[str], extras: bool, **_: bool
) -> None:
    """Only pictures in which the base drew the word exactly are counted. Figures are in % or in seconds."""
    lists, runs = load_words(words), []
    for seed in seeds:
        folder, cache = out / f"gate-{seed}", out / f"cache-{seed}"
        kept(out / f"training-{seed}.json", partial(train, base, words, folder, cache, "--seed", seed))
        runs.append(kept(out / f"effect-{seed}.json", partial(effect, folder, lists, seed)))
        if seed == 0 and extras and words:
            for count in (1, BLOCKED):
                kept(
                    out / f"block-{count}.json",
                    partial(blocking, base, words, out / f"block-{count}", cache, count),
                )
            kept(out / "robustness.json", partial(robustness, folder, lists))
    for method in beside:
        flags = "--method", method, "--seed", seeds[0]
        kept(out / f"{method}.json", partial(train, base, words, out / method, out / "cache", *flags))
        kept(out / f"effect-{method}.json", partial(effect, out / method, lists, seeds[0]))
    for name in runs[0]:
        values = [run[name] for run in runs if name in run]
        click.echo(f"| {name} | {fmean(values):.1f} ({min(values):.1f} to {max(values):.1f}) |")


if __name__ == "__main__":
    main()
