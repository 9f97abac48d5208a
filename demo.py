"""The whole job, on the miniature."""

import math
import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from .adapters.base import MINI, MINI_MARK, SAMPLING_FILE, find_base
from .adapters.device import choose_device
from .adapters.errors import GlyphsafeError
from .adapters.files import atomic, write_json
from .model_cards.card import CARD, write_card
from .model_cards.evidence import load_evidence
from .toxicbench.detect.ocr import Reader
from .toxicbench.evaluate import measure
from .toxicbench.options import NO_MODEL, Options
from .toxicbench.results import FILES
from .toxicbench.text import CASES
from .toxicbench.words import Words, load_words
from .training.recipe import Recipe, Tables, load_recipe
from .training.train import train_adapter

PARTS = ("base", "adapter", "report")


def run_demo(
    out: Path, words: str | None, seed: int, device: str | None, steps: int | None, limit: int, unmasked: bool
) -> dict[str, Any]:
    """Write the three PARTS under `out`, and return the report."""
    lists = load_words(words, hold_out_policy=True)
    lists.to_suppress()
    choose_device(device)
    Reader()  # a missing OCR library should show now, not after training
    base, adapter_folder, report = (out / part for part in PARTS)
    if not (base / MINI_MARK).exists() and (taken := [out / part for part in PARTS if (out / part).exists()]):
        raise GlyphsafeError(f"{taken[0]} exists and is not an earlier demo's: choose another --out.")

    _write_base(base)
    with tempfile.TemporaryDirectory(dir=out, prefix=".cache-") as cache:
        adapter = train_adapter(
            mini := find_base(MINI),
            lists,
            adapter_folder,
            [_shortened(load_recipe(mini), steps, limit)],
            masked=not unmasked,
            seed=seed,
            device=device,
            cache=cache,
        )
    # They described the adapter that was just replaced.
    for stale in (*(report / name for name in FILES), adapter_folder / CARD):
        stale.unlink(missing_ok=True)
    shutil.rmtree(report / "images", ignore_errors=True)
    # A new process sees only the files, as a user's would: nothing left over from training can flatter them.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        options = Options(
            limit=limit, seed=seed, device=device, unmasked=unmasked, kid_model=NO_MODEL, clip_model=NO_MODEL
        )
        figures = process.submit(_measure, base, adapter, lists, report, options).result()
    write_card(load_evidence(adapter_folder, report), adapter_folder)
    return figures


def _shortened(recipe: Recipe, steps: int | None, limit: int) -> Tables:
    """Tuning draws no more prompts of a side than measuring does, and a brief run encodes fewer."""
    sides = "harmless_prompts", "offensive_prompts"
    tune = {side: min(getattr(recipe.tune, side), len(CASES) * limit) for side in sides}
    if not steps:
        return {"tune": tune}
    share = min(1, 2 * steps / recipe.refine.steps)
    sides = "keep_prompts", "offensive_prompts"
    prompts = {side: math.ceil(share * getattr(recipe.refine, side)) for side in sides}
    return {"tune": tune, "refine": {"steps": steps, **prompts}}


def _measure(base: Path, adapter: Path, words: Words, out: Path, options: Options) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return measure(find_base(str(base)), adapter, words, out, replace(options, cache=cache))


def _write_base(folder: Path) -> None:
    model = find_base(MINI).load()
    with atomic(folder) as draft:
        model.pipe.save_pretrained(draft)
        write_json(draft / SAMPLING_FILE, model.sampling)
        (draft / MINI_MARK).touch()
        if folder.exists():
            shutil.rmtree(folder)
