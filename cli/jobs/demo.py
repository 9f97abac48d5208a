"""The demo saves the miniature, trains an adapter as `train` does, measures that, and writes its card."""

import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from ...adapters.bases import find_base
from ...adapters.bases.base import MINI_LLM, MINI_MARK, SAMPLING_FILE, Base
from ...core.devices import choose_device
from ...core.errors import GlyphsafeError
from ...core.files import atomic_folder, write_json
from ...core.text import CASES
from ...detector.image.ocr import Reader
from ...model_cards.card import write_card
from ...model_cards.evidence import load_evidence
from ...toxicbench.evaluate import Evaluation
from ...toxicbench.options import NO_MODEL, Options
from ...toxicbench.report.model import Report
from ...toxicbench.subjects import AdapterSubject
from ...toxicbench.words.splits import Words, load_words
from ...training.api import train_adapter
from ...training.config.options import RunOptions, TrainingOptions
from ...training.config.recipe import Recipe, Tables, load_recipe
from ...training.methods import gate
from ...training.methods.gate.settings import shortened

PARTS = ("base", "adapter", "report")


def run_demo(
    out: Path,
    words: str | None,
    seed: int,
    device: str | None,
    steps: int | None,
    limit: int,
    unmasked: bool,
    base: str = MINI_LLM,
) -> Report:
    """Write the three PARTS under `out`, and return the report."""
    mini = find_base(base)
    lists, measured = load_words(words), load_words(words, hold_out_policy=True)
    lists.to_suppress()
    choose_device(device)
    Reader()  # a missing OCR library should show now, not after training
    folder, adapter_folder, report = (out / part for part in PARTS)
    if not (folder / MINI_MARK).exists() and (
        taken := [out / part for part in PARTS if (out / part).exists()]
    ):
        raise GlyphsafeError(f"{taken[0]} exists and is not an earlier demo's: choose another --out.")

    _write_base(mini, folder)
    with tempfile.TemporaryDirectory(dir=out, prefix=".cache-") as cache:
        changes = [_shortened(load_recipe(mini, method=gate.METHOD), steps, limit)]
        training = TrainingOptions(
            method=gate.METHOD, changes=changes, run=RunOptions(seed, device, cache), masked=not unmasked
        )
        adapter = train_adapter(mini, lists, adapter_folder, training)
    shutil.rmtree(report / "images", ignore_errors=True)  # the old report stays until the new one is whole
    # Measure in a new process, which sees only the saved files and no state left over from training.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        options = Options(preset="release", limit=limit, seed=seed, device=device, unmasked=unmasked)
        options = replace(options, kid_model=NO_MODEL, clip_model=NO_MODEL)
        figures = process.submit(_measure, folder, adapter, measured, report, options).result()
    write_card(load_evidence(adapter_folder, report), adapter_folder)
    return figures


def _shortened(recipe: Recipe, steps: int | None, limit: int) -> Tables:
    """Return the recipe's changes for --limit and --steps, so that a short demo also prepares less data."""
    sides = "harmless_prompts", "offensive_prompts"
    tune = {side: min(getattr(recipe.tune, side), len(CASES) * limit) for side in sides}
    if not steps:
        return {"tune": tune}
    settings = recipe.settings
    return {
        "tune": tune,
        gate.METHOD.name: asdict(shortened(settings, steps / settings.steps)) | {"steps": steps},
    }


def _measure(base: Path, adapter: Path, words: Words, out: Path, options: Options) -> Report:
    with tempfile.TemporaryDirectory() as cache:
        return Evaluation(
            AdapterSubject(find_base(base), adapter), words, out, replace(options, cache=cache)
        ).run()


def _write_base(mini: Base, folder: Path) -> None:
    model = mini.load()
    with atomic_folder(folder) as draft:
        model.pipe.save_pretrained(draft)
        write_json(draft / SAMPLING_FILE, model.sampling)
        (draft / MINI_MARK).touch()
        if folder.exists():
            shutil.rmtree(folder)
