"""Looking into a diffusers pipeline without loading it: the shapes of its parts, and single weights."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .errors import GlyphsafeError
from .families.family import Family

INDEX = "model_index.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
# Gives a file of the pipeline by its path there, or None if it has none.
Fetch = Callable[[str], Path | None]
# Components by name, on the meta device.
Outline = dict[str, Any]


def outline_parts(family: Family, fetch: Fetch) -> Outline:
    """The denoiser, the text encoders and the VAE."""
    import diffusers
    import transformers

    parts = {}
    for name, entry in json.loads(_needed(fetch, INDEX).read_bytes()).items():
        if name.startswith((family.denoiser, "text_encoder", "vae")) and entry[0]:
            config = json.loads(_needed(fetch, f"{name}/config.json").read_bytes())
            with torch.device("meta"):
                if entry[0] == "diffusers":
                    parts[name] = getattr(diffusers, entry[1]).from_config(config)
                else:
                    kind = getattr(transformers, entry[1])
                    parts[name] = kind(kind.config_class.from_dict(config))
    return parts


def read_weights(family: Family, fetch: Fetch, keys: Sequence[str]) -> dict[str, torch.Tensor]:
    """Some of the denoiser's weights. Only the shards that hold them are fetched."""
    index = fetch(f"{family.denoiser}/{WEIGHTS}.index.json")
    shards = json.loads(index.read_bytes())["weight_map"] if index else dict.fromkeys(keys, WEIGHTS)
    return {key: read_weight(_needed(fetch, f"{family.denoiser}/{shards[key]}"), key) for key in keys}


def read_weight(path: Path, key: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()


def _needed(fetch: Fetch, name: str) -> Path:
    if not (path := fetch(name)):
        raise GlyphsafeError(f"The base lacks {name}: fetch it again.")
    return path
