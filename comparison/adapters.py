"""`train_once` trains a comparison's adapter, unless an earlier run made it from the same inputs."""

import json
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..adapters.adapter_file import FILE_NAME
from ..adapters.bases.base import Base
from ..core.devices import release_memory
from ..core.files import write_json
from ..toxicbench.words.splits import Words
from ..training.api import train_adapter
from ..training.config import version_1
from ..training.config.digest import training_digest
from ..training.config.options import TrainingOptions

MADE, FORMAT_VERSION = "made.json", 2

logger = logging.getLogger(__name__)


def train_once(
    base: Base, words: Words, folder: Path, options: TrainingOptions, results: Iterable[Path]
) -> float:
    """Return the seconds that training took. A new adapter outdates `results`, which are deleted."""
    inputs = {1: version_1.comparison_digest(base, words, options), 2: training_digest(base, words, options)}
    seconds = None
    with suppress(OSError, ValueError, KeyError, TypeError):
        made = json.loads((folder / MADE).read_bytes())
        if (folder / FILE_NAME).exists() and made["inputs"] == inputs[made["format_version"]]:
            seconds = float(made["seconds"])
    if seconds is None:
        logger.info(f"Training {options.method.name}.")
        (folder / MADE).unlink(missing_ok=True)
        release_memory()
        start = time.perf_counter()
        train_adapter(base, words, folder, options)
        seconds = round(time.perf_counter() - start, 1)
        for stale in results:
            stale.unlink(missing_ok=True)
    made = {"format_version": FORMAT_VERSION, "inputs": inputs[FORMAT_VERSION], "seconds": seconds}
    write_json(folder / MADE, made)
    return seconds
