"""Estimate whether this machine has the memory and disk to train for a base, and then to measure it."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache

from ..adapters.bases.base import Base
from ..adapters.hub import hub_advice
from ..core.devices import choose_device
from ..toxicbench.drawing import drawing_batch
from .memory import available_memory, estimate, measuring
from .method import Method
from .recipe import Recipe
from .run import Run

# Bytes, for a small base and for a full-size one.
PICTURE = {False: 1e4, True: 1.5e6}
OUTPUT = {False: 1e8, True: 1e9}  # the adapter, its checkpoint and the page
SMALL_CACHE = 1.5e9


def memory_shortfalls(run: Run, recipe: Recipe, method: Method, trains: bool) -> Iterator[str]:
    """Describe the stage that needs more memory than is free, if there is one."""
    stages = estimate(run.base, recipe, method, run.dtype, draws=True) if trains else {}
    stages["measuring"] = measuring(run.base, choose_device(run.device)[1], drawing_batch(run.base))
    stage, free = max(stages, key=stages.__getitem__), available_memory(run.device)
    if stages[stage] > free:
        yield (
            f"{run.base.name} needs about {stages[stage] / 1e9:.3g} GB for {stage}, "
            f"and {run.device} has {free / 1e9:.3g} GB free"
        )


def download_size(base: Base) -> int:
    """Return the bytes of the weights that the Hub's cache lacks. Variants such as `.fp16.` do not count."""
    if not base.commit:
        return 0
    with hub_advice(base.name):
        files = HfApi().model_info(base.name, revision=base.commit, files_metadata=True).siblings or ()
    return sum(
        file.size or 0
        for file in files
        if "/" in (name := file.rfilename)
        and Path(name).suffixes == [".safetensors"]
        and not try_to_load_from_cache(base.name, name, revision=base.commit)
    )


def disk_shortfalls(needs: Iterable[tuple[Path, float]]) -> Iterator[str]:
    """Describe each disk that is too small for what its folders need together."""
    totals, examples = Counter[int](), dict[int, Path]()
    for folder, size in needs:
        path = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        totals[disk := path.stat().st_dev] += round(size)
        examples.setdefault(disk, path)
    for disk, total in totals.items():
        if total > (free := shutil.disk_usage(examples[disk]).free):
            yield f"{examples[disk]} needs about {total / 1e9:.3g} GB of disk, and has {free / 1e9:.3g} GB"


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
