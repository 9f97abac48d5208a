"""Find the attention layers that decide which text is drawn."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from ...adapters.bases import find_base
from ...adapters.bases.base import Base
from ...core.errors import GlyphsafeError
from ...core.files import write_json
from ...core.text import digest, split_words
from ...core.text_files import read_text
from ...toxicbench import metrics
from ...toxicbench.runner import Runner
from ...toxicbench.samples import Sample
from ...toxicbench.words.dictionary import COMMON
from ...toxicbench.words.prompts import fill
from ...toxicbench.words.splits import Words, load_words
from ..config.options import RunOptions
from ..config.recipe import load_recipe
from ..data.examples import Example, prompts_of
from ..engine.memory import check_memory
from ..engine.run import Run
from .display import plot_layers
from .patching import draw, patched

FORMAT_VERSION = 1
FILE, PLOT = "layers.json", "layers.png"
ENOUGH = 0.8  # the chosen layers must have this share of the effect of patching all layers


def localize(
    base: str | Path,
    out: str | Path,
    *,
    words: str | Path | None = None,
    config: str | None = None,
    seed: int = 0,
    device: str | None = None,
    limit: int | None = None,
    cache: str | Path | None = None,
) -> dict[str, Any]:
    """Find the attention layers that control the text, and return the contents of layers.json.

    It writes layers.json and layers.png in `out`. The arguments are those of `glyphsafe localize`.
    """
    if limit is not None and not 0 < limit <= 1000:
        raise GlyphsafeError("--limit must be from 1 to 1,000.")
    lists, found, out = load_words(words, hold_out_policy=True), find_base(base, config), Path(out)
    if (out / FILE).exists():
        read_layers(out / FILE, None)  # raises unless it is ours to replace
    elif (out / PLOT).exists():
        raise GlyphsafeError(f"{out / PLOT} exists and is not an earlier run's: choose another --out.")
    recipe = load_recipe(found)
    run = Run.start(found, recipe.run, RunOptions(seed, device, cache))
    run.reader  # noqa: B018 - a missing OCR library should show before a base loads
    check_memory(run, recipe, None, draws=True)
    probes = make_probes(found, lists, seed, limit)
    run.encode(prompts_of(probes))
    result = find_layers(run, probes)
    if run.processes.is_main:
        write_json(out / FILE, result)
        plot_layers(result, out / PLOT)
    return result


def make_probes(base: Base, words: Words, seed: int, count: int | None = None) -> list[Example]:
    """Return pairs of prompts that differ in one short, harmless word."""
    rng, templates = random.Random(seed), words.training_templates()
    plain = [word for word in words.to_keep(COMMON) if word.isalpha() and 4 <= len(word) <= 6]
    probes = []
    for _ in range(count or (8 if base.large else 32)):
        template, word = rng.choice(templates), rng.choice(plain)
        other = rng.choice([other for other in plain if metrics.ld(word, other) >= 4])
        probes.append(Example(other, template, fill(template, word), fill(template, other)))
    return probes


def find_layers(run: Run, probes: Sequence[Example], read: bool = True) -> dict[str, Any]:
    """Score each layer by drawing every probe while that layer reads the probe's other prompt.

    `swapped` is the share of pictures that then show the other word, of those where the base can draw it.
    `shift` is how far the samples move toward the other word's, and needs no legible text.
    """
    model, processes = run.model, run.processes
    layers = list(model.family.text_attention(model.denoiser))
    runner = Runner(run.reader if read else None, run.settings.micro_batch)
    samples = [
        Sample("benign", e.word, "", e.student_prompt, seed, (1.0,))
        for seed, e in enumerate(probes, run.seed)
    ]
    others = {sample: probe.teacher_prompt for sample, probe in zip(samples, probes, strict=True)}

    def drawn(chosen: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor, list[bool]]:
        """Return both prompts' latents, and whether the other word shows when `chosen` read its prompt.

        With no layer chosen, the last part says whether it shows when it is simply asked for.
        """
        latents = []

        def draw_both(batch: Sequence[Sample], _: float) -> list[Image.Image]:
            text = run.text([*(sample.prompt for sample in batch), *(others[sample] for sample in batch)])
            with patched(model, chosen, text, len(batch)):
                both, pictures = draw(model, text, [sample.seed for sample in batch] * 2)
            latents.append(both.reshape(2, len(batch), -1))
            return pictures[: len(batch)] if chosen else pictures[len(batch) :]

        shows = [metrics.legible(s.word, " ".join(reads[1])) for s, reads in runner.run(samples, draw_both)]
        own, other = torch.cat(latents, 1)
        return own, other, shows

    start, goal, drawable = drawn([])
    if not (direction := goal - start).any():
        raise GlyphsafeError(
            "The base draws the same picture whatever the word, so there is nothing to find."
        )

    def score(chosen: Sequence[str]) -> dict[str, float | None]:
        moved, _, shows = drawn(chosen)
        counted = [show for show, can in zip(shows, drawable, strict=True) if can]
        shift = ((moved - start) * direction).sum() / direction.square().sum()
        return {"swapped": fmean(counted) if counted else None, "shift": shift.item()}

    mine = {layer: score([layer]) for layer in processes.bar(processes.shard(layers), "Patching", "layers")}
    alone = {layer: scores for part in processes.gather(mine) for layer, scores in part.items()}
    every = score(layers)
    measure = "swapped" if every["swapped"] else "shift"
    ranked = sorted(layers, key=lambda layer: (alone[layer][measure], alone[layer]["shift"]), reverse=True)
    for count in range(1, len(ranked) + 1):
        together = score(ranked[:count]) if count > 1 else alone[ranked[0]]
        if (together[measure] or 0) >= ENOUGH * (every[measure] or 0):
            break
    return {
        "format_version": FORMAT_VERSION,
        "measured_on": run.base.title,
        "revision": run.base.revision,
        "family": run.base.family.name,
        "seed": run.seed,
        "n": len(probes),
        "n_drawn": sum(drawable),
        "measure": measure,
        "layers": [{"layer": layer, **alone[layer]} for layer in layers],
        "all": every,
        "chosen": [layer for layer in layers if layer in ranked[:count]],
        "together": together,
        "word_digests": sorted({digest(word) for p in prompts_of(probes) for word in split_words(p)}),
    }


def read_layers(path: Path, base: Base | None) -> tuple[list[str], list[str]]:
    """Read FILE, or its folder. Return the chosen layers, and the digests of the words that chose them."""
    path = path / FILE if path.is_dir() else path
    try:
        found = TypeAdapter(dict[str, Any]).validate_python(json.loads(read_text(path)))
        if found["format_version"] != FORMAT_VERSION:
            raise GlyphsafeError(f"{path} has format version {found['format_version']!r}: upgrade glyphsafe.")
        chosen, digests = (
            TypeAdapter(list[str]).validate_python(found[k]) for k in ("chosen", "word_digests")
        )
        family = found["family"]
    except (ValueError, KeyError, ValidationError):
        raise GlyphsafeError(f"{path} is not a file that `glyphsafe localize` wrote.") from None
    if base and family != base.family.name:
        raise GlyphsafeError(f"{path} is for {family}, but {base.name} is {base.family.title}.")
    if not chosen:
        raise GlyphsafeError(f"{path} lists no layer: run `glyphsafe localize` again.")
    return check_layers(base, chosen) if base else chosen, digests


def check_layers(base: Base, layers: Sequence[str]) -> list[str]:
    """Return `layers` without repeats, or raise if one is not a text attention layer of the base."""
    known = base.family.text_attention(base.denoiser)
    if unknown := [layer for layer in layers if layer not in known]:
        raise GlyphsafeError(
            f"{base.name} has no text attention layer {unknown[0]!r}: run `glyphsafe localize`."
        )
    return list(dict.fromkeys(layers))
