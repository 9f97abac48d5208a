"""Base models that are diffusers pipelines, in a folder or on the Hub."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, errors, hf_hub_download

from ...core.errors import GlyphsafeError
from ..hub import hub_advice
from ..tensor_files import read_shapes, read_tensor
from .base import Base
from .quantise import in_four_bits, unpacked

INDEXES = INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
HALF = "fp16"  # the variant that many repositories keep beside weights in float32


@dataclass(frozen=True, kw_only=True)
class Pretrained(Base):
    source: str  # a Hub id if `commit` is set, and a folder if not

    def build_pipeline(self, dtype: torch.dtype, **given: Any) -> Any:
        import diffusers

        given = {**dict.fromkeys(self.family.left_out), **given}
        pipeline, folder = getattr(diffusers, self.index["_class_name"]), self.download(self.variant, **given)

        def options(files: str) -> dict[str, Any]:
            variant = self.variant if has_half(path.name for path in folder.glob(files)) else None
            return {"dtype": dtype, "use_safetensors": True, "variant": variant}

        for name, entry in pipeline.load_config(folder).items():
            if self.is_network(name) and name not in given and entry[0]:
                given[name] = self.load_network(entry, folder / name, **options(f"{name}/*"))
        return pipeline.from_pretrained(str(folder), **options("*/*"), **given)

    def is_network(self, component: str) -> bool:
        """Tell whether it is a denoiser or a text encoder. A second denoiser may make the guidance."""
        return bool(re.fullmatch(rf"text_encoder(_\d)?|.*{self.family.denoiser}", component))

    def has_weights(self, component: str) -> bool:
        return self.is_network(component) or component == "vae"

    def load_network(self, entry: Sequence[Any], folder: Path, **options: Any) -> Any:
        """A pipeline would fill a missing weight with noise, and only warn."""
        network, found = class_of(entry).from_pretrained(folder, output_loading_info=True, **options)
        if missing := found["missing_keys"]:
            raise GlyphsafeError(
                f"{self.source} lacks the weight {folder.name}.{min(missing)}: fetch it again."
            )
        return network

    @cached_property
    def variant(self) -> str | None:
        """Return "fp16" if the denoiser has that variant, unless its full weights are already on disk."""
        index = self.find_file(INDEX)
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
        parts = {}
        for name, entry in self.index.items():
            if self.has_weights(name) and isinstance(entry, list) and entry[0]:
                config, kind = json.loads(self._file(f"{name}/config.json").read_bytes()), class_of(entry)
                with torch.device("meta"):
                    in_diffusers = entry[0] == "diffusers"
                    parts[name] = (
                        kind.from_config(config)
                        if in_diffusers
                        else kind(kind.config_class.from_dict(config))
                    )
        return parts

    def read_weights(self, keys: Sequence[str]) -> dict[str, torch.Tensor]:
        """Read the weights from their shards. No other shard is downloaded."""
        return {key: self._read_weight(self._file(shard), key) for key, shard in self.shards(keys).items()}

    def _read_weight(self, shard: Path, key: str) -> torch.Tensor:
        if (weight := read_tensor(shard, key)).dtype != torch.uint8 or not in_four_bits(self.denoiser):
            return weight
        names = [name for name in read_shapes(shard) if name.startswith(f"{key}.")]
        return unpacked(weight, {name.removeprefix(f"{key}."): read_tensor(shard, name) for name in names})

    def shards(self, keys: Sequence[str]) -> dict[str, str]:
        """Return the name of the file that holds each of the denoiser's weights."""
        folder, infix = self.family.denoiser, f".{self.variant}" if self.variant else ""
        index = self.find_file(f"{folder}/{WEIGHTS}.index{infix}.json")
        if not index:
            return dict.fromkeys(keys, f"{folder}/{WEIGHTS.replace('.', f'{infix}.')}")
        shards = json.loads(index.read_bytes())["weight_map"]
        return {key: f"{folder}/{shards[key]}" for key in keys}

    def find_file(self, name: str) -> Path | None:
        return fetch(self.source, self.commit, name)

    def _file(self, name: str) -> Path:
        if not (path := self.find_file(name)):
            raise GlyphsafeError(f"The base lacks {name}: fetch it again.")
        return path


def class_of(entry: Sequence[Any]) -> Any:
    """Return the class that an entry of a pipeline's index names. It must be diffusers' or transformers'."""
    import diffusers
    import transformers

    return getattr({"diffusers": diffusers, "transformers": transformers}[entry[0]], entry[1])


def has_half(names: Iterable[str]) -> bool:
    """Tell whether any of these files holds weights of the fp16 variant."""
    return any(f".{HALF}" in name and name.endswith(".safetensors") for name in names)


def fetch(source: str, commit: str | None, name: str) -> Path | None:
    """Return the pipeline's file `name`, downloading it if need be, or None if there is no such file."""
    if not commit:
        return path if (path := Path(source, name)).is_file() else None
    with hub_advice(source), suppress(errors.EntryNotFoundError):
        return Path(hf_hub_download(source, name, revision=commit))
    return None
