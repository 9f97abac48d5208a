"""Write a copy of a base with an adapter in its weights."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

from ...core.digests import digest_files
from ...core.errors import GlyphsafeError
from ...core.files import atomic_folder, write_bytes, write_json
from ...core.quiet import quiet
from ..adapter_file import Adapter, opened, read_adapter
from ..apply import check_family, find_layers
from ..bases.base import MINI_MARK, SAMPLING_FILE, Base
from ..bases.pretrained import Pretrained, read_weight
from ..bases.single_file import Checkpoint, refuse_scaled
from ..fingerprint import recognise
from ..networks import Networks, encoder_of
from .baked import Baked, legal_files_in, pipeline_files
from .edit import Edit, edited
from .record import CONFIG_KEY, METADATA_KEY, RECORD, BakeRecord, record_in_file
from .shards import copy_changed
from .shareable import shareable_files

PICKLED = (".bin", ".ckpt", ".pt", ".pth")


def bake(base: Base, weights: Path, out: Path) -> tuple[Baked, bool]:
    """Write the folder `out`, whole or not at all. Also tell whether the adapter is this base's own."""
    adapter = read_adapter(weights)
    check_family(adapter.header, base.family, base.name)
    _refuse_overwrite(base, out := out.resolve())
    find_layers(Networks(base.denoiser, SimpleNamespace(**base.components), adapter.layers), adapter)
    found = recognise(adapter, lambda path: base.layer_weights([path])[path])
    marked = (
        record_in_file(base.path) if isinstance(base, Checkpoint) else base.denoiser.config.get(CONFIG_KEY)
    )
    if found == "edited" or marked:
        raise GlyphsafeError(f"{base.name} has an adapter baked in already: bake the base that it came from.")
    with atomic_folder(out) as draft:
        if isinstance(base, Checkpoint):
            record = _bake_file(base, adapter, weights, draft)
        else:
            with _as_folder(base, draft.parent) as folder:
                record = _bake_folder(base, folder, adapter, weights, draft)
        write_bytes(draft / RECORD, record.as_bytes())
    baked = Baked(out / record.file if record.file else out, record)
    return baked, found == "base" or base.revision == adapter.header.revision


def _refuse_overwrite(base: Base, out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise GlyphsafeError(f"{out} exists, and is never written over: choose a new --out.")
    if isinstance(base, Pretrained) and not base.commit and Path(base.source).resolve() in out.parents:
        raise GlyphsafeError(f"{out} is inside the base: choose an --out beside it.")


def _check_room(files: Iterable[Path], out: Path) -> None:
    needed, free = sum(file.stat().st_size for file in files), shutil.disk_usage(out).free
    if needed > free:
        raise GlyphsafeError(
            f"The copy needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free: choose another --out."
        )


def _record(base: Base, adapter: Adapter, weights: Path, edit: Edit, file: str | None = None) -> BakeRecord:
    if missed := [path for path in adapter.layers if path not in edit.layers]:
        raise GlyphsafeError(f"{base.name} has no safetensors weight for {missed[0]!r}: fetch it again.")
    return BakeRecord(
        base=base.name,
        revision=base.revision,
        file=file,
        adapter=digest_files([weights]),
        header=adapter.header,
        layers={path: edit.layers[path] for path in adapter.layers},
        dtypes=sorted(edit.dtypes),
        surviving=round(edit.surviving, 4),
        precisions=edit.precisions,
    )


def _bake_file(base: Checkpoint, adapter: Adapter, weights: Path, out: Path) -> BakeRecord:
    """The record comes first in the file, so each layer is edited twice: at first only to measure it."""
    _check_room([base.path], out)
    places = base.places(list(adapter.layers))

    measured = Edit(adapter)
    for key, layers in places.items():
        tensor = read_weight(base.path, key)
        refuse_scaled(base.path, [tensor])
        for path, rows in layers.items():  # a file may fuse several layers in one tensor
            measured.add(path, tensor[rows])

    def changed(key: str, tensor: torch.Tensor) -> torch.Tensor:
        for path, rows in places[key].items():
            tensor[rows] = edited(tensor[rows], *adapter.layers[path]).to(tensor.dtype)
        return tensor

    record = _record(base, adapter, weights, measured, f"{base.path.stem}-glyphsafe.safetensors")
    metadata = {METADATA_KEY: record.model_dump_json()}
    copy_changed(base.path, out / str(record.file), places, changed, metadata)
    return record


@contextmanager
def _as_folder(base: Base, scratch: Path) -> Iterator[Path]:
    if isinstance(base, Pretrained):
        yield base.download()
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder, quiet():
        base.load().pipe.save_pretrained(folder)
        yield Path(folder)


def _bake_folder(base: Base, folder: Path, adapter: Adapter, weights: Path, out: Path) -> BakeRecord:
    """Copy the pipeline's files. Every variant of an edited component, such as fp16, gets the edit."""
    files, edit = shareable_files(pipeline_files(folder)) | legal_files_in(folder), Edit(adapter)
    weighted = {Path(name).parent for name in files if name.endswith(".safetensors")}
    for part in (folder / name for name in {Path(name).parent for name in files} - weighted - {Path()}):
        if any(file.suffix in PICKLED for file in part.iterdir()):
            raise GlyphsafeError(f"{part} holds only pickled weights: save it as safetensors.")
    _check_room((folder / name for name in files), out)
    for name, file in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, bytes):
            (out / name).write_bytes(file)
        elif file.suffix == ".safetensors" and (paths := _layers_in(file, adapter)):
            _bake_shard(file, out / name, paths, edit)
        else:
            shutil.copyfile(file, out / name)
    record, config = _record(base, adapter, weights, edit), out / base.family.denoiser / "config.json"
    write_json(config, json.loads(config.read_bytes()) | {CONFIG_KEY: record.mark})
    # A distilled base is known by its name, which the copy does not have.
    write_json(out / SAMPLING_FILE, base.full_sampling())
    if base.miniature:
        (out / MINI_MARK).touch()
    return record


def _bake_shard(shard: Path, copy: Path, paths: Mapping[str, str], edit: Edit) -> None:
    def changed(key: str, weight: torch.Tensor) -> torch.Tensor:
        refuse_scaled(shard, [weight])
        return edit.add(paths[key], weight)

    copy_changed(shard, copy, paths, changed)


def _layers_in(shard: Path, adapter: Adapter) -> dict[str, str]:
    """Return the adapter's layers that a shard holds, by their keys in it."""
    part = shard.parent.name
    own = (path for path in adapter.layers if (encoder_of(path) or adapter.family.denoiser) == part)
    keys = {f"{path.removeprefix(f'{part}.')}.weight": path for path in own}
    with opened(shard) as file:
        return {key: keys[key] for key in list(file.keys()) if key in keys}
