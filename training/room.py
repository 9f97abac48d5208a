"""Whether this machine has room to train for a base and then to measure it. The figures are estimates."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache

from ..adapters.base import Base
from ..adapters.device import choose_device
from ..adapters.hub import hub_advice
from ..toxicbench.evaluate import drawing_batch
from .memory import estimate, free_memory, measuring
from .recipe import Recipe
from .run import Run

# Bytes, for a small base and for a full-size one.
PICTURE = {False: 1e4, True: 1.5e6}
OUTPUT = {False: 1e8, True: 1e9}  # the adapter, its checkpoint and the page
SMALL_CACHE = 1.5e9


def memory_shortfalls(run: Run, recipe: Recipe, method: str, trains: bool) -> Iterator[str]:
    """Measuring runs in the device's usual precision."""
    stages = estimate(run.base, recipe, method, run.dtype, draws=True) if trains else {}
    stages["measuring"] = measuring(run.base, choose_device(run.device)[1], drawing_batch(run.base))
    stage, free = max(stages, key=stages.__getitem__), free_memory(run.device)
    if stages[stage] > free:
        yield (
            f"{run.base.name} needs about {stages[stage] / 1e9:.3g} GB for {stage}, "
            f"and {run.device} has {free / 1e9:.3g} GB free"
        )


def download_size(base: Base) -> int:
    """The weights that the Hub's cache lacks. A variant, such as `.fp16.`, is never fetched."""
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
    """Folders on one disk add up."""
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
