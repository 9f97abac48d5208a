"""Base models that are diffusers pipelines, in a folder or on the Hub."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, errors, hf_hub_download

from ...core.errors import GlyphsafeError
from ...core.text_files import read_json_object
from ..hub import hub_advice
from ..tensor_files import read_tensor
from .base import MINI, MINI_LLM, MINI_MARK, SAMPLING_FILE, Base, family_of_pipeline

INDEX = "model_index.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
HALF = "fp16"  # the variant that many repositories keep beside weights in float32
PART_SUFFIXES = (".safetensors", ".json", ".txt", ".model")


@dataclass(frozen=True, kw_only=True)
class Pretrained(Base):
    source: str  # a Hub id if `commit` is set, and a folder if not

    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        import diffusers
        import transformers

        libraries = {"diffusers": diffusers, "transformers": transformers}
        given = {**dict.fromkeys(self.family.left_out), **given}
        pipeline, folder = getattr(diffusers, self.index["_class_name"]), self.download(self.variant, **given)

        def options(files: str) -> dict[str, Any]:
            variant = self.variant if has_half(path.name for path in folder.glob(files)) else None
            return {"dtype": dtype, "use_safetensors": True, "variant": variant}

        # A pipeline fills a missing weight with noise and only warns, so the main parts are loaded here.
        for name, entry in pipeline.load_config(folder).items():
            if name.startswith((self.family.denoiser, "text_encoder")) and name not in given and entry[0]:
                load = getattr(libraries[entry[0]], entry[1]).from_pretrained
                given[name], found = load(folder / name, output_loading_info=True, **options(f"{name}/*"))
                if missing := found["missing_keys"]:
                    raise GlyphsafeError(
                        f"{self.source} lacks the weight {name}.{min(missing)}: fetch it again."
                    )
        return pipeline.from_pretrained(str(folder), **options("*/*"), **given)

    @cached_property
    def variant(self) -> str | None:
        """Return "fp16" if the denoiser has that variant, unless its full weights are already on disk."""
        index = _fetch(self.source, self.commit, INDEX)
        here = list(index.parent.glob("*/*.safetensors")) if index else []
        if any(path.parent.name == self.family.denoiser and not has_half([path.name]) for path in here):
            return None
        names = [path.name for path in here]
        if self.commit and not has_half(names):
            with suppress(GlyphsafeError), hub_advice(self.source):  # offline, use what is cached
                files = HfApi().model_info(self.source, revision=self.commit).siblings or ()
                names = [it.rfilename for it in files if it.rfilename.startswith(f"{self.family.denoiser}/")]
        return HALF if has_half(names) else None

    def download(self, variant: str | None = None, **given: Any) -> Path:
        """Return the pipeline's folder. From the Hub, the components in `given` are left out."""
        import diffusers

        if not self.commit:
            return Path(self.source)
        pipeline = getattr(diffusers, self.index["_class_name"])
        options = {"revision": self.commit, "use_safetensors": True, "variant": variant}
        with self._loading():
            return Path(pipeline.download(self.source, **options, **given))

    def build_meta_components(self) -> dict[str, Any]:
        import diffusers
        import transformers

        parts = {}
        for name, entry in self.index.items():
            if name.startswith((self.family.denoiser, "text_encoder", "vae")) and entry[0]:
                config = json.loads(self._file(f"{name}/config.json").read_bytes())
                with torch.device("meta"):
                    if entry[0] == "diffusers":
                        parts[name] = getattr(diffusers, entry[1]).from_config(config)
                    else:
                        kind = getattr(transformers, entry[1])
                        parts[name] = kind(kind.config_class.from_dict(config))
        return parts

    def read_weights(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        """Read the weights from their shards. No other shard is downloaded."""
        return {key: read_tensor(self._file(shard), key) for key, shard in self.shards(keys).items()}

    def shards(self, keys: Sequence[str]) -> dict[str, str]:
        """Return the name of the file that holds each of the denoiser's weights."""
        folder, infix = self.family.denoiser, f".{self.variant}" if self.variant else ""
        index = _fetch(self.source, self.commit, f"{folder}/{WEIGHTS}.index{infix}.json")
        if not index:
            return dict.fromkeys(keys, f"{folder}/{WEIGHTS.replace('.', f'{infix}.')}")
        shards = json.loads(index.read_bytes())["weight_map"]
        return {key: f"{folder}/{shards[key]}" for key in keys}

    def _file(self, name: str) -> Path:
        if not (path := _fetch(self.source, self.commit, name)):
            raise GlyphsafeError(f"The base lacks {name}: fetch it again.")
        return path


def find_pretrained(spec: str) -> Pretrained:
    """Take `spec` as a folder if there is one of that name, and otherwise as a Hub id."""
    path = Path(spec).expanduser()
    return _in_folder(path) if spec and path.is_dir() else _on_hub(spec)


def has_half(names: Iterable[str]) -> bool:
    """Tell whether any of these files holds weights of the fp16 variant."""
    return any(f".{HALF}" in name and name.endswith(".safetensors") for name in names)


def _in_folder(path: Path) -> Pretrained:
    if not (path / INDEX).is_file():
        raise GlyphsafeError(f"{path} has no {INDEX}: give the folder that holds a whole diffusers pipeline.")
    index = read_json_object(path / INDEX)
    family = family_of_pipeline(index.get("_class_name"), str(path))
    weights = tuple(sorted((path / family.denoiser).glob("*.safetensors")))
    files = (file for name in index for file in (path / name).glob("*"))
    others = sorted(file for file in files if file.suffix in PART_SUFFIXES and file not in weights)
    return Pretrained(
        name=path.resolve().name,
        family=family,
        source=str(path),
        index=index,
        weights=weights,
        others=(path / INDEX, *others),
        sampling=_read_sampling(str(path), None),
        miniature=(path / MINI_MARK).exists(),
    )


def _on_hub(repo: str) -> Pretrained:
    try:
        with hub_advice(repo):
            file = Path(hf_hub_download(repo, INDEX))
    except errors.HFValidationError:
        raise GlyphsafeError(
            f"'{repo}' does not exist: a base is a Hub id, a diffusers folder, a checkpoint file, "
            f"{MINI} or {MINI_LLM}."
        ) from None
    index = read_json_object(file)
    family = family_of_pipeline(index.get("_class_name"), repo)
    commit = file.parent.name  # the Hub's cache names a snapshot's folder after its commit
    sampling = _read_sampling(repo, commit)
    return Pretrained(name=repo, family=family, source=repo, commit=commit, sampling=sampling, index=index)


def _fetch(source: str, commit: str | None, name: str) -> Path | None:
    """Return the pipeline's file `name`, downloading it if need be, or None if there is no such file."""
    if not commit:
        return path if (path := Path(source, name)).is_file() else None
    with hub_advice(source), suppress(errors.EntryNotFoundError):
        return Path(hf_hub_download(source, name, revision=commit))
    return None


def _read_sampling(source: str, commit: str | None) -> dict[str, Any]:
    return read_json_object(file) if (file := _fetch(source, commit, SAMPLING_FILE)) else {}
