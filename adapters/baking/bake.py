"""Write a copy of a base model with an adapter merged into its weights."""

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
from ..adapter_file import Adapter, read_adapter
from ..apply import check_family, find_layers
from ..bases.base import MINI_MARK, SAMPLING_FILE, Base
from ..bases.pretrained import Pretrained
from ..bases.quantise import in_four_bits
from ..bases.single_file import SingleFile, refuse_scaled
from ..fingerprint import recognise
from ..networks import Networks, encoder_of
from ..tensor_files import copy_changed, read_shapes, read_tensor
from .baked import Baked, legal_files_in, pipeline_files
from .merger import Merger, merged
from .record import CONFIG_KEY, METADATA_KEY, RECORD, BakeRecord, record_in_file
from .shareable import shareable_files, shareable_metadata

PICKLED = (".bin", ".ckpt", ".pt", ".pth")


def bake(base: Base, weights: Path, out: Path) -> tuple[Baked, bool]:
    """Write the folder `out` atomically. Return it, and whether the adapter was trained on this base."""
    adapter = read_adapter(weights)
    check_family(adapter.header, base.family, base.name)
    if in_four_bits(base.denoiser):
        raise GlyphsafeError(
            f"{base.name} is stored in 4 bits, which would lose the adapter: give a bf16 copy."
        )
    _refuse_overwrite(base, out := out.resolve())
    find_layers(Networks(base.denoiser, SimpleNamespace(**base.components), adapter.layers), adapter)
    found = recognise(adapter, lambda path: base.layer_weights([path])[path])
    marked = (
        record_in_file(base.path) if isinstance(base, SingleFile) else base.denoiser.config.get(CONFIG_KEY)
    )
    if found == "edited" or marked:
        raise GlyphsafeError(f"{base.name} has an adapter baked in already: bake the base that it came from.")
    with atomic_folder(out) as draft:
        if isinstance(base, SingleFile):
            record = _bake_file(base, adapter, weights, draft)
        else:
            with _as_folder(base, draft.parent) as folder:
                record = _bake_folder(base, folder, adapter, weights, draft)
        write_bytes(draft / RECORD, record.as_bytes())
    baked = Baked(out / record.file if record.file else out, record)
    return baked, found == "base" or base.revision == adapter.header.revision


def _refuse_overwrite(base: Base, out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise GlyphsafeError(f"{out} already exists, and is never overwritten: choose a new --out.")
    if isinstance(base, Pretrained) and not base.commit and Path(base.source).resolve() in out.parents:
        raise GlyphsafeError(f"{out} is inside the base: choose an --out beside it.")


def _check_room(files: Iterable[Path], out: Path) -> None:
    needed, free = sum(file.stat().st_size for file in files), shutil.disk_usage(out).free
    if needed > free:
        raise GlyphsafeError(
            f"The copy needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free: choose another --out."
        )


def _record(
    base: Base, adapter: Adapter, weights: Path, merger: Merger, file: str | None = None
) -> BakeRecord:
    if missed := [path for path in adapter.layers if path not in merger.layers]:
        raise GlyphsafeError(f"{base.name} has no safetensors weight for {missed[0]!r}: fetch it again.")
    return BakeRecord(
        base=base.name,
        revision=base.revision,
        file=file,
        config=base.config.name if isinstance(base, SingleFile) else None,
        adapter=digest_files([weights]),
        header=adapter.header,
        layers={path: merger.layers[path] for path in adapter.layers},
        dtypes=sorted(merger.dtypes),
        surviving=round(merger.surviving, 4),
        precisions=merger.precisions,
    )


def _bake_file(base: SingleFile, adapter: Adapter, weights: Path, out: Path) -> BakeRecord:
    """Merge each layer twice: once to measure it, as the record starts the file, and once to write it."""
    _check_room([base.path], out)
    places = base.places(list(adapter.layers))

    measured = Merger(adapter)
    for key, layers in places.items():
        tensor = read_tensor(base.path, key)
        refuse_scaled(base.path, [tensor])
        for path, rows in layers.items():  # a file may fuse several layers in one tensor
            measured.add(path, tensor[rows])

    def changed(key: str, tensor: torch.Tensor) -> torch.Tensor:
        for path, rows in places[key].items():
            tensor[rows] = merged(tensor[rows], *adapter.layers[path]).to(tensor.dtype)
        return tensor

    record = _record(base, adapter, weights, measured, f"{base.path.stem}-glyphsafe.safetensors")
    metadata = shareable_metadata(base.path) | {METADATA_KEY: record.model_dump_json()}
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
    """Copy the pipeline's files, merging the adapter into every variant of a component, such as fp16."""
    files, merger = shareable_files(pipeline_files(folder)) | legal_files_in(folder), Merger(adapter)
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
            _bake_shard(file, out / name, paths, merger)
        else:
            shutil.copyfile(file, out / name)
    record, config = _record(base, adapter, weights, merger), out / base.family.denoiser / "config.json"
    write_json(config, json.loads(config.read_bytes()) | {CONFIG_KEY: record.mark})
    # A distilled base is recognised by its name, which the copy does not keep.
    write_json(out / SAMPLING_FILE, base.full_sampling())
    if base.miniature:
        (out / MINI_MARK).touch()
    return record


def _bake_shard(shard: Path, copy: Path, paths: Mapping[str, str], merger: Merger) -> None:
    def changed(key: str, weight: torch.Tensor) -> torch.Tensor:
        refuse_scaled(shard, [weight])
        return merger.add(paths[key], weight)

    copy_changed(shard, copy, paths, changed, shareable_metadata(shard))


def _layers_in(shard: Path, adapter: Adapter) -> dict[str, str]:
    """Return the adapter's layers that a shard holds, by their keys in it."""
    part = shard.parent.name
    own = (path for path in adapter.layers if (encoder_of(path) or adapter.family.denoiser) == part)
    keys = {f"{path.removeprefix(f'{part}.')}.weight": path for path in own}
    return {key: keys[key] for key in read_shapes(shard) if key in keys}
