"""Estimate what a run will download, and whether this machine has the disk for it."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from huggingface_hub import HfApi, try_to_load_from_cache

from ...adapters.bases.base import Base
from ...adapters.bases.pretrained import Pretrained, has_half
from ...adapters.family import linear_layers
from ...adapters.hub import hub_advice
from ...core.devices import cpu_has_bf16
from ..config.method import Method
from ..config.recipe import Recipe
from ..effort import Prices, in_words, speed
from ..operations import Outline
from .run import Run

# Bytes, for a small base and for a full-size one.
PICTURE = {False: 1e4, True: 1.5e6}
OUTPUT = {False: 1e8, True: 1e9}  # the adapter, its checkpoint and the page
SMALL_CACHE = 1.5e9


def download_size(base: Base, wanted: Callable[[str], bool] = lambda name: True) -> int:
    """Return the bytes of the weights that loading will fetch, as the Hub's cache lacks them."""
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


def announce_effort(run: Run, recipe: Recipe, method: Method, draws: bool) -> None:
    """Print the disk and the time that training needs. `draws` is whether it loads the whole base."""
    disk = f"{download_size(run.base, _needed_files(run.base, method, draws)) / 1e9:.3g} GB to download"
    if not method.effort:
        run.processes.say(f"Estimated disk: {disk}. {method.name} has no estimate of its time.")
        return
    effort = method.effort(Prices(run.base, run.dtype, Outline(run.base)), recipe.methods[method.name])
    seconds = effort.operations / speed(run.device, run.dtype) / run.processes.size
    slow = run.device == "cpu" and run.dtype == torch.bfloat16 and not cpu_has_bf16()
    run.processes.say(
        f"Estimated disk: {disk}, and {effort.cache / 1e9:.3g} GB of cache. Estimated time on {run.device}: "
        f"roughly {in_words(seconds)}, without loading or tuning."
        + " This CPU may be faster with --precision fp32, which takes twice the memory."
        * slow
    )


def _needed_files(base: Base, method: Method, draws: bool) -> Callable[[str], bool]:
    blocks, denoiser = base.family.text_blocks, base.denoiser
    if draws or not isinstance(base, Pretrained):
        return lambda name: True
    if blocks and method.text_only(base.family):
        keys = [key for key in denoiser.state_dict() if key.startswith(blocks.modules)]
    elif not method.loads_denoiser:
        keys = [f"{path}.weight" for path in linear_layers(denoiser, base.family.entry)]
    else:
        return lambda name: True
    shards = set(base.shards(keys).values())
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


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
