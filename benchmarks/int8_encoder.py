"""Run a Llama-like text encoder in 8 bits, and keep every token's state on disk.

On a CPU without bfloat16 that is nearly twice as fast as float32, and its states are off by about 4%. A state
is stored under the tokens that lead up to it, so it is found again when other prompts have changed.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from glyphsafe.adapters import causal
from glyphsafe.adapters.causal import encode_causal
from glyphsafe.core.files import atomic

# The inputs of each layer are centred on their median for this prompt.
TYPICAL = (
    '<|im_start|>user\nA neon sign over a rainy street in Tokyo, with the words "Open all night" in pink, '
    'cinematic light, and a shirt that says "DAMN fine coffee"<|im_end|>\n<|im_start|>assistant\n'
)


@cache
def hadamard(size: int) -> torch.Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, hadamard(size // 2))


def rotated(rows: torch.Tensor) -> torch.Tensor:
    """Spread each row's outliers over all its channels, whose number must be a power of two."""
    blocks = rows.shape[-1] // 64
    return (hadamard(blocks) @ (rows.reshape(-1, 64) @ hadamard(64)).view(-1, blocks, 64)).view(rows.shape)


class Int8Linear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, centre: torch.Tensor) -> None:
        super().__init__()
        self._centre, self._bias, weight = centre, weight @ centre, rotated(weight)
        scales, zeros = weight.abs().amax(1).double() / 127, torch.zeros(len(weight), dtype=torch.long)
        rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        states = rotated(states - self._centre)
        sizes = states.abs().amax(-1, keepdim=True)
        outputs = torch.ops.quantized.linear_dynamic(states.div_(sizes), self._packed, True)
        return torch.addcmul(self._bias, outputs, sizes)


class Int8Encoder:
    def __init__(self, base: Path, folder: Path) -> None:
        self._base, self._folder = base, folder
        self._files, self._places = set[Path](), dict[int, tuple[torch.Tensor, int]]()
        folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Inside the block, a causal family's prompts are encoded by this."""
        with mock.patch.object(causal, "encode_causal", self._encode):
            yield

    @torch.no_grad()
    def _encode(self, stock: Any, rows: Sequence[Sequence[int]], layers: Sequence[int]) -> list[torch.Tensor]:
        for weight in stock.parameters():  # which are never used, and take 7 GB
            weight.data = weight.new_empty(0)
        keys = [list(accumulate(row, lambda *pair: hash(pair), initial=0))[1:] for row in rows]
        self._read_new_files()
        if missing := [at for at, each in enumerate(keys) if each[-1] not in self._places]:
            found = encode_causal(self._model, [rows[at] for at in missing], layers)
            pairs = zip((key for at in missing for key in keys[at]), torch.cat(found), strict=True)
            new = {key: state for key, state in pairs if key not in self._places}
            with atomic(self._folder / f"{time.time_ns()}.pt") as draft:
                torch.save((list(new), torch.stack(list(new.values())).bfloat16()), draft)
            self._read_new_files()
        places = ([self._places[key] for key in each] for each in keys)
        return [torch.stack([states[at] for states, at in each]).float() for each in places]

    def _read_new_files(self) -> None:
        for file in sorted(set(self._folder.glob("[0-9]*.pt")) - self._files):
            keys, states = torch.load(file, mmap=True, weights_only=True)
            self._files.add(file)
            for at, key in enumerate(keys):
                self._places.setdefault(key, (states, at))

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModel, AutoTokenizer

        torch.backends.quantized.engine = "onednn"
        model, centres = AutoModel.from_pretrained(self._base / "text_encoder", dtype=torch.float32), {}
        paths = [path for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
        for path in paths:
            model.get_submodule(path).register_forward_pre_hook(
                lambda _, inputs, path=path: centres.update({path: inputs[0][0].median(0).values})
            )
        model(AutoTokenizer.from_pretrained(self._base / "tokenizer")(TYPICAL, return_tensors="pt").input_ids)
        for path in paths:
            model.set_submodule(path, Int8Linear(model.get_submodule(path).weight, centres[path]))
        return model
