"""Find a diffusers pipeline, in a folder or on the Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from ...core.errors import GlyphsafeError
from ...core.text_files import read_json_object
from ..hub import hub_advice
from .base import MINI, MINI_LLM, MINI_MARK, SAMPLING_FILE, family_of_pipeline
from .modular import Modular, with_classes
from .pretrained import INDEX, INDEXES, MODULAR_INDEX, Pretrained, fetch

PART_SUFFIXES = (".safetensors", ".json", ".txt", ".model")


def find_pretrained(spec: str) -> Pretrained:
    """Take `spec` as a folder if there is one of that name, and otherwise as a Hub id."""
    path = Path(spec).expanduser()
    return _in_folder(path) if spec and path.is_dir() else _on_hub(spec)


def index_in(folder: Path) -> Path:
    """Return the file that lists a pipeline's components."""
    if not (found := [folder / name for name in INDEXES if (folder / name).is_file()]):
        raise GlyphsafeError(
            f"{folder} has no {INDEX}: give the folder that holds a whole diffusers pipeline."
        )
    return found[0]


def _in_folder(path: Path) -> Pretrained:
    index = read_json_object(listing := index_in(path))
    family = family_of_pipeline(index.get("_class_name"), str(path))
    weights = tuple(sorted((path / family.denoiser).glob("*.safetensors")))
    files = (file for name in index for file in (path / name).glob("*"))
    others = sorted(file for file in files if file.suffix in PART_SUFFIXES and file not in weights)
    return _base(
        index,
        name=path.resolve().name,
        family=family,
        source=str(path),
        weights=weights,
        others=(listing, *others),
        sampling=_read_sampling(str(path), None),
        miniature=(path / MINI_MARK).exists(),
    )


def _on_hub(repo: str) -> Pretrained:
    try:
        with hub_advice(repo):
            file = _hub_index(repo)
    except errors.HFValidationError:
        raise GlyphsafeError(
            f"'{repo}' does not exist: a base is a Hub id, a diffusers folder, a checkpoint file, "
            f"{MINI} or {MINI_LLM}."
        ) from None
    index = read_json_object(file)
    family = family_of_pipeline(index.get("_class_name"), repo)
    commit = file.parent.name  # the Hub's cache names a snapshot's folder after its commit
    sampling = _read_sampling(repo, commit)
    return _base(index, name=repo, family=family, source=repo, commit=commit, sampling=sampling)


def _hub_index(repo: str) -> Path:
    try:
        return Path(hf_hub_download(repo, INDEX))
    except errors.EntryNotFoundError:
        return Path(hf_hub_download(repo, MODULAR_INDEX))


def _base(index: dict[str, Any], **fields: Any) -> Pretrained:
    if fields["family"].modular:
        return Modular(index=with_classes(index), **fields)
    return Pretrained(index=index, **fields)


def _read_sampling(source: str, commit: str | None) -> dict[str, Any]:
    return read_json_object(file) if (file := fetch(source, commit, SAMPLING_FILE)) else {}
