"""Write a FLUX of real size whose denoiser's files are sparse, apart from the layer that reads the prompt."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from real_configs import write_outline

from glyphsafe.adapters.bases import find_base
from glyphsafe.adapters.bases.base import SAMPLING_FILE
from glyphsafe.adapters.bases.mini.model import silent_clip
from glyphsafe.adapters.bases.pretrained import INDEX, WEIGHTS
from glyphsafe.core.files import write_json

WIDTH, SHARDS = 3072, 3
Shapes = Mapping[str, tuple[int, ...]]


def write_flux(folder: Path, tokenizer: Any, encoder: Any, tokens: int) -> Path:
    """Write a sharded pipeline in `folder`, and return the path of the same denoiser as a single file."""
    write_outline("flux", folder)
    index, text = json.loads((folder / INDEX).read_text()), encoder.config.d_model
    parts = *silent_clip(projected=False), tokenizer, encoder
    for name, part in zip(("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2"), parts, strict=True):
        part.save_pretrained(folder / name)
        index[name] = ["transformers", type(part).__name__]
    write_json(folder / "scheduler/scheduler_config.json", {})
    write_json(folder / INDEX, {**index, "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]})
    write_json(folder / SAMPLING_FILE, {"max_sequence_length": tokens})
    config = folder / "transformer/config.json"
    write_json(config, {**json.loads(config.read_text()), "joint_attention_dim": text})

    entry = (torch.randn(WIDTH, text, generator=torch.manual_seed(0)) / text**0.5).bfloat16()
    shapes = [(key, tuple(w.shape)) for key, w in find_base(str(folder)).denoiser.state_dict().items()]
    names = [f"diffusion_pytorch_model-{at + 1:05}-of-{SHARDS:05}.safetensors" for at in range(SHARDS)]
    for at, name in enumerate(names):
        _write(folder / "transformer" / name, dict(shapes[at::SHARDS]), "context_embedder.weight", entry)
    places = {key: names[at % SHARDS] for at, (key, _) in enumerate(shapes)}
    write_json(folder / f"transformer/{WEIGHTS}.index.json", {"weight_map": places})
    _write(
        single := folder.with_name(f"{folder.name}.safetensors"),
        dict(_original(text)),
        "txt_in.weight",
        entry,
    )
    return single


def _original(text: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Return the tensors of a checkpoint as its makers name them, and as ComfyUI keeps it."""
    w = WIDTH
    layers = {"img_in": (w, 64), "txt_in": (w, text), "final_layer.linear": (64, w)}
    layers["final_layer.adaLN_modulation.1"] = 2 * w, w
    for name, inputs in {"time_in": 256, "guidance_in": 256, "vector_in": 768}.items():
        layers |= {f"{name}.in_layer": (w, inputs), f"{name}.out_layer": (w, w)}
    doubles = [f"double_blocks.{number}.{side}_" for number in range(19) for side in ("img", "txt")]
    singles = [f"single_blocks.{number}." for number in range(38)]
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    for blocks, sizes, norm in ((doubles, double, "attn.norm"), (singles, single, "norm")):
        layers |= {block + name: (a * w, b * w) for block in blocks for name, (a, b) in sizes.items()}
        yield from (
            (f"{block}{norm}.{kind}_norm.scale", (128,)) for block in blocks for kind in ("query", "key")
        )
    for name, shape in layers.items():
        yield from ((f"{name}.weight", shape), (f"{name}.bias", shape[:1]))


def _write(path: Path, shapes: Shapes, key: str, weight: torch.Tensor) -> None:
    entries, end = {}, 0
    for name, shape in shapes.items():
        entries[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(start + end)
        if key in entries:
            file.seek(start + entries[key]["data_offsets"][0])
            file.write(weight.view(torch.uint8).numpy().tobytes())
