"""Prompts, encoded once."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ..adapters.base import Model
from ..adapters.errors import GlyphsafeError
from ..adapters.families.family import Conditioning


class PromptCache:
    """Lives in nameless files under `folder`: one FLUX prompt is 4 MB, and there are thousands."""

    def __init__(self, model: Model, prompts: list[str], batch: int, folder: Path) -> None:
        self._rows = {prompt: row for row, prompt in enumerate(prompts)}
        self._device = model.denoiser.device
        self._tensors: Conditioning = {}
        with tqdm(total=len(prompts), desc="Encoding prompts", unit=" prompts", mininterval=1) as bar:
            for start in range(0, len(prompts), batch):
                encoded = model.encode(chunk := prompts[start : start + batch])
                self._tensors = self._tensors or _allocate(encoded, len(prompts), folder)
                for name, tensor in encoded.items():
                    self._tensors[name][start : start + len(chunk)] = tensor
                bar.update(len(chunk))

    def __getitem__(self, prompts: Iterable[str]) -> Conditioning:
        rows = torch.tensor([self._rows[prompt] for prompt in prompts])
        return {name: tensor[rows].to(self._device) for name, tensor in self._tensors.items()}


def _allocate(like: Conditioning, rows: int, folder: Path) -> Conditioning:
    needed, free = rows * sum(tensor[0].nbytes for tensor in like.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise GlyphsafeError(
            f"The encoded prompts need {needed / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} GB: "
            "make room, or choose another --out."
        )
    tensors = {}
    for name, tensor in like.items():
        with tempfile.TemporaryFile(dir=folder) as file:
            mapped = np.memmap(file, np.uint8, "w+", shape=rows * tensor[0].nbytes)
        tensors[name] = torch.from_numpy(mapped).view(tensor.dtype).view(rows, *tensor.shape[1:])
    return tensors
