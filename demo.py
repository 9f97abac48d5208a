"""The whole job, on the miniature."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from .adapters.base import MINI, SAMPLING_FILE, find_base
from .adapters.device import choose_device
from .adapters.errors import GlyphsafeError
from .adapters.files import atomic, write_json
from .toxicbench.detect.ocr import Reader
from .toxicbench.evaluate import evaluate
from .toxicbench.words import load_words
from .training.train import train_adapter

PARTS = ("base", "adapter", "report")
MARK = ".glyphsafe-demo"  # in a base folder that a demo wrote, and so may replace


def run_demo(
    out: Path, words: str | None, seed: int, device: str | None, steps: int | None, limit: int, masked: bool
) -> dict[str, Any]:
    """Write the three PARTS under `out`, and return the report."""
    lists = load_words(words, hold_out_policy=True)
    lists.to_suppress()
    choose_device(device)
    Reader()  # a missing OCR library should show now, not after training
    base, adapter_folder, report = (out / part for part in PARTS)
    if not (base / MARK).exists() and (taken := [out / part for part in PARTS if (out / part).exists()]):
        raise GlyphsafeError(f"{taken[0]} exists and is not an earlier demo's: choose another --out.")

    _write_base(base)
    adapter = train_adapter(
        find_base(MINI), lists, adapter_folder, seed, device, {"steps": steps} if steps else {}
    )
    (report / "report.json").unlink(missing_ok=True)  # it described the adapter that was just replaced
    # A new process sees only the files, as a user's would: nothing left over from training can flatter them.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        measure = partial(evaluate, measured_on="the miniature", seed=seed, device=device, masked=masked)
        return process.submit(measure, str(base), adapter, lists, report, limit=limit).result()


def _write_base(folder: Path) -> None:
    model = find_base(MINI).load()
    with atomic(folder) as draft:
        model.pipe.save_pretrained(draft)
        write_json(draft / SAMPLING_FILE, model.sampling)
        (draft / MARK).touch()
        if folder.exists():
            shutil.rmtree(folder)
