"""Estimate what a run will download and cache, and whether this machine has the disk space."""

import logging
import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache

from ...adapters.bases.base import Base
from ...adapters.bases.pretrained import Pretrained, has_half
from ...adapters.hub import hub_advice
from ..config.method import Method
from ..config.recipe import Recipe
from .memory import adds_denoiser, estimate
from .run import Run

logger = logging.getLogger(__name__)


def download_size(base: Base, wanted: Callable[[str], bool] = lambda name: True) -> int:
    """Return the bytes of the weights that are not in the Hub's local cache yet."""
    if not base.commit:
        return 0
    with hub_advice(base.name):
        files = HfApi().model_info(base.name, revision=base.commit, files_metadata=True).siblings or ()
    parts = defaultdict(list)
    for file in files:
        part, _, name = file.rfilename.rpartition("/")
        if part in base.index and part not in base.family.left_out and name.endswith(".safetensors"):
            parts[part].append(file)
    fetched = []
    for found in parts.values():
        half = (
            [file for file in found if has_half([file.rfilename])] if getattr(base, "variant", None) else []
        )
        fetched += half or [file for file in found if Path(file.rfilename).suffixes == [".safetensors"]]
    return sum(
        file.size or 0
        for file in fetched
        if wanted(file.rfilename)
        and not try_to_load_from_cache(base.name, file.rfilename, revision=base.commit)
    )


def log_disk_estimate(run: Run, recipe: Recipe, method: Method, draws: bool, budget: float) -> None:
    """`draws` is whether the run generates images, and `budget` is the cache's limit in gigabytes."""
    whole = draws or adds_denoiser(run, recipe, method)
    download = download_size(run.base, _needed_files(run.base, method, whole)) / 1e9
    cache = estimate(run.base, recipe, method, run.dtype, draws).cache / 1e9
    cached = f"{cache:.3g}" if math.isfinite(cache) else f"up to {budget:g}"
    logger.info(f"Estimated disk: {download:.3g} GB to download, and {cached} GB of cache.")


def _needed_files(base: Base, method: Method, whole: bool) -> Callable[[str], bool]:
    """Return a test of whether the run downloads a file of the base's repository."""
    if whole or method.loads_denoiser(base.family) or not isinstance(base, Pretrained):
        return lambda name: True
    blocks = base.family.text_blocks
    keys = [key for key in base.denoiser.state_dict() if blocks and blocks.needs(key)]
    shards = set(base.shards(keys).values()) if method.is_gate else set()
    return lambda name: name in shards or name.startswith("text_encoder")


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
