"""Base models that are modular pipelines. Their index may say that a component is in another repository."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download

from ...core.digests import digest_files
from ..hub import hub_advice
from .pretrained import Pretrained, class_of, fetch

SOURCE = "pretrained_model_name_or_path"  # the key, in a component's entry, of its repository or folder
SMALL_FILES = "*.json", "*.jinja", "*.txt", "*.model"
LEGAL_FILES = "LICEN[CS]E*", "NOTICE*"


class Location(NamedTuple):
    source: str  # a Hub id if `revision` is set, and a folder if not
    revision: str | None
    folder: str  # within it


@dataclass(frozen=True, kw_only=True)
class Modular(Pretrained):
    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        """Load each component here, as the pipeline's own `load_components` only warns if one fails."""
        import diffusers

        blocks = self.index.get("_blocks_class_name")
        pipe = class_of(("diffusers", self.index["_class_name"]))(blocks and getattr(diffusers, blocks)())
        parts = {**dict.fromkeys(self.family.left_out), **given}
        for name in self._stored.keys() & pipe.components.keys() - parts.keys():
            entry, folder = self.index[name], self._download(name)
            if self.has_weights(name):
                options = {
                    "dtype": dtype,
                    "use_safetensors": True,
                    "variant": self._spec(name).get("variant"),
                }
                parts[name] = self.load_network(entry, folder, **options)
            else:
                parts[name] = class_of(entry).from_pretrained(folder)
        pipe.register_components(**parts)
        return pipe

    @cached_property
    def variant(self) -> str | None:
        return self._spec(self.family.denoiser).get("variant")

    @cached_property
    def file_digests(self) -> list[str]:
        """Components in other repositories or folders count too."""
        used = (place for name, place in self._stored.items() if name not in self.family.left_out)
        return [*super().file_digests, *(_version(place) for place in used if place.source != self.source)]

    def download(self, variant: str | None = None, **given: Any) -> Path:
        """Return the pipeline's folder, with the components that are in its own repository."""
        if not self.commit:
            return Path(self.source)
        for name in (name for name, place in self._stored.items() if place.source == self.source):
            self._download(name)
        with hub_advice(self.source):
            return Path(snapshot_download(self.source, revision=self.commit, allow_patterns=[*LEGAL_FILES]))

    def find_file(self, name: str) -> Path | None:
        component, _, file = name.partition("/")
        if not (place := self._stored.get(component)):
            return super().find_file(name)
        return fetch(place.source, place.revision, Path(place.folder, file).as_posix())

    @cached_property
    def _stored(self) -> dict[str, Location]:
        """Return where the components with files are. The pipeline makes the others from their defaults."""
        names = (name for name, entry in self.index.items() if isinstance(entry, list) and entry[0])
        return {name: self._locate(name) for name in names}

    def _locate(self, name: str) -> Location:
        """As in diffusers, a local pipeline's own files come before those that its index names."""
        spec = self._spec(name)
        source, folder = spec.get(SOURCE) or self.source, spec.get("subfolder", name) or ""
        here = not self.commit and folder and Path(self.source, folder).is_dir()
        if here or source.lower() == self.source.lower():
            return Location(self.source, self.commit, folder)
        on_disk = not self.commit and Path(source).is_dir()
        return Location(source, None if on_disk else spec.get("revision") or "main", folder)

    def _spec(self, name: str) -> Mapping[str, Any]:
        return next(iter(self.index[name][2:]), {})

    def _download(self, name: str) -> Path:
        source, revision, folder = self._stored[name]
        if not revision:
            return Path(source, folder)
        files = *SMALL_FILES, *(["*.safetensors"] if self.has_weights(name) else [])
        patterns = [Path(folder, pattern).as_posix() for pattern in files]
        with hub_advice(source):
            return Path(snapshot_download(source, revision=revision, allow_patterns=patterns), folder)


def _version(place: Location) -> str:
    """Return the commit of a component's repository, or a digest of its files on disk."""
    if not place.revision:
        return digest_files(sorted(filter(Path.is_file, Path(place.source, place.folder).iterdir())))
    with hub_advice(place.source):
        configs = Path(place.folder, "*config.json").as_posix()
        return Path(snapshot_download(place.source, revision=place.revision, allow_patterns=configs)).name


def with_classes(index: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the class of each component that was not loaded when the index was saved."""

    def filled(entry: Any) -> Any:
        unloaded = isinstance(entry, list) and len(entry) == 3 and not entry[0] and entry[2].get(SOURCE)
        return [*entry[2]["type_hint"], entry[2]] if unloaded else entry

    return {name: filled(entry) for name, entry in index.items()}
