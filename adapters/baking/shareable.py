"""Choose which of a base's files and metadata go into a baked model, which is made to be shared.

A user's folder can hold notes and tokens, and its configuration files can hold local paths.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.text_files import read_json_object
from ..bases.base import SAMPLING_FILE
from ..bases.modular import SOURCE, with_classes
from ..bases.pretrained import INDEX, MODULAR_INDEX
from ..hub import HUB_ID
from ..tensor_files import read_metadata

VARIANT = r"(\.(fp16|bf16|fp32|fp8\w*|ema|non_ema))?"
WEIGHTS = rf"(diffusion_pytorch_model|model){VARIANT}(-\d+-of-\d+)?{VARIANT}\.safetensors"
SHARD_INDEX = re.compile(rf"{WEIGHTS}\.index{VARIANT}\.json")
CONFIG = re.compile(r"((scheduler|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json")
# The other files of a component that diffusers and transformers read.
LOADED = re.compile(
    rf"{WEIGHTS}|(tokenizer|tekken|vocab|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(merges|vocab)\.txt|(spiece|tokenizer|sentencepiece\.bpe)\.model|chat_template\.jinja|.+\.tiktoken"
)
PATH_KEY = re.compile(r"_?name_or_path|.+_file|cache_dir")
# In a file's metadata: ComfyUI's workflow, a trainer's datasets, a merge's recipe, and any absolute path.
PRIVATE_KEY = re.compile(r"prompt|workflow|(ss|sd_merge)_.+")
LOCAL_PATH = re.compile(r"(?:^|[\s\"'=])(?:~?/[\w.-]+/|[A-Za-z]:[\\/]|\\\\\w)")


def shareable_files(files: Mapping[str, Path]) -> dict[str, bytes | Path]:
    """Return the files that loading needs. A configuration with local paths comes as bytes, without them."""
    indexes = [file for file in files.values() if SHARD_INDEX.fullmatch(file.name)]
    shards = {
        index.with_name(Path(name).name)
        for index in indexes
        for name in read_json_object(index)["weight_map"].values()
    }
    shared: dict[str, bytes | Path] = {}
    for name, file in files.items():
        if name.count("/") > 1:
            continue
        if name == MODULAR_INDEX:
            shared[name] = f"{json.dumps(_modular_index(read_json_object(file), files), indent=2)}\n".encode()
        elif name == INDEX or CONFIG.fullmatch(file.name):
            bare = _without_paths(config := read_json_object(file))
            shared[name] = file if bare == config else f"{json.dumps(bare, indent=2)}\n".encode()
        elif name == SAMPLING_FILE or file in shards or file in indexes or LOADED.fullmatch(file.name):
            shared[name] = file
    return shared


def shareable_metadata(path: Path) -> dict[str, str]:
    return {
        name: value
        for name, value in read_metadata(path).items()
        if not (PRIVATE_KEY.fullmatch(name) or LOCAL_PATH.search(value))
    }


def _modular_index(index: Mapping[str, Any], files: Mapping[str, Path]) -> dict[str, Any]:
    """Name no source for a copied component. From the Hub, diffusers would load the base's instead."""
    copied = {name.partition("/")[0] for name in files}

    def shared(entry: Any) -> Any:
        if not (isinstance(entry, list) and len(entry) == 3):
            return entry
        elsewhere = entry[2].get("subfolder") not in copied and HUB_ID.fullmatch(entry[2].get(SOURCE) or "")
        return entry if elsewhere else [*entry[:2], entry[2] | {SOURCE: None, "revision": None}]

    return {name: shared(entry) for name, entry in with_classes(_without_paths(index)).items()}


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_paths(each)
        for key, each in value.items()
        if not (PATH_KEY.fullmatch(key) and isinstance(each, str))
    }
