"""Run a CLIP's encoders in batches and in half precision. ComfyUI runs one prompt at a time, in fp32."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import comfy.model_management
import torch
from comfy.sd1_clip import SDClipModel
from torch.utils._pytree import tree_map_only

from ..core.devices import cpu_has_bf16

BATCH_TOKENS = 4096  # whose activations fit in the memory that ComfyUI keeps free for an encoder
MOST_ERROR = (
    0.1  # the median relative error of a token, against fp32. The gate is trained under far more noise.
)
Tokens = dict[str, list[list[tuple[int, float]]]]  # for each tokenizer, chunks of (id, weight)
Row = tuple[int, ...]


class Arithmetic(NamedTuple):
    device: torch.device
    dtype: torch.dtype


class Batcher:
    """ComfyUI still assembles each prompt's conditioning, but from outputs that were computed in a batch."""

    def __init__(self, clip: Any, causal: bool, probe: Tokens) -> None:
        self._clip, self._causal = clip, causal
        found = (
            (key, getattr(clip.cond_stage_model, name, None))
            for key in probe
            for name in (key, f"clip_{key}")
        )
        self._parts = {key: part for key, part in found if isinstance(part, SDClipModel)}
        with torch.inference_mode():
            self.probed = clip.encode_from_tokens(probe).float().cpu()  # which also loads the encoders
            self.arithmetic = {
                key: self._choose(part, _rows([probe], key)) for key, part in self._parts.items()
            }

    @torch.inference_mode()
    def encode(self, prompts: Sequence[Tokens]) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Return each prompt's tokens [1, length, width], and its pooled embedding if there is one."""
        with ExitStack() as undo:
            for key, part in self._parts.items():
                part.encode = partial(_looked_up, cache(partial(self._outputs, key, _rows(prompts, key))))
                undo.callback(delattr, part, "encode")
            # The first call loads the encoders and sets their options, which would be slow for each.
            first = self._clip.encode_from_tokens(prompts[0], return_pooled=True)
            return [first, *(self._clip.cond_stage_model.encode_token_weights(it)[:2] for it in prompts[1:])]

    def _outputs(self, key: str, rows: Sequence[Row]) -> dict[Row, Any]:
        """Return what the encoder gives for each row alone: states [1, ..., length, width], and more."""
        part, outputs = self._parts[key], dict[Row, Any]()
        for batch in self._batches(rows):
            # What follows a token cannot change it in a causal encoder, so rows of any length go together.
            padded = [row + (part.special_tokens["pad"],) * (len(batch[-1]) - len(row)) for row in batch]
            if found := _run(part, padded, self.arithmetic[key]):
                outputs |= {row: _own(found, at, len(row)) for at, row in enumerate(batch)}
            else:
                outputs |= {row: _own(part([row]), 0, len(row)) for row in batch}
        return outputs

    def _batches(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        groups = defaultdict(list)
        for row in sorted(set(rows), key=lambda row: (len(row), row)):
            groups[0 if self._causal else len(row)].append(row)
        for group in groups.values():
            batch: list[Row] = []
            for row in group:
                # A batch ends when it is full, or when a quarter of its first row would be padding.
                if batch and ((len(batch) + 1) * len(row) > BATCH_TOKENS or 3 * len(row) > 4 * len(batch[0])):
                    yield batch
                    batch = []
                batch.append(row)
            yield batch

    def _choose(self, part: Any, rows: Sequence[Row]) -> Arithmetic:
        """Return the quickest arithmetic that gives nearly what ComfyUI's own does."""
        stock, wanted = Arithmetic(self._clip.patcher.load_device, torch.float32), part(rows)[0]
        # On a Mac or a small GPU ComfyUI leaves the encoder on the CPU. A batch is worth moving it for.
        device = comfy.model_management.get_torch_device() if stock.device.type == "cpu" else stock.device
        own = getattr(part.transformer, "dtype", None)
        halves = sorted(quick_halves(device), key=lambda kind: kind != own) if own != torch.float32 else []
        for arithmetic in (Arithmetic(device, kind) for kind in (*halves, torch.float32)):
            if arithmetic != stock and (found := _run(part, rows, arithmetic)):
                errors = (found[0] - wanted).norm(dim=-1) / wanted.norm(dim=-1)
                if errors.nanmedian() <= MOST_ERROR:
                    return arithmetic
        return stock


def quick_halves(device: torch.device) -> list[torch.dtype]:
    """Return the half precisions in which the device is quicker than in float32."""
    if device.type == "cpu":
        return [torch.bfloat16] * cpu_has_bf16()
    has = comfy.model_management.should_use_bf16(device), comfy.model_management.should_use_fp16(device)
    return [kind for kind, quick in zip((torch.bfloat16, torch.float16), has, strict=True) if quick]


def _run(part: Any, rows: Sequence[Row], arithmetic: Arithmetic) -> Any:
    """Return the encoder's outputs, or None if that arithmetic fails or overflows, as T5's does in fp16.

    ComfyUI's layers cast their weights to their input's type and device, so only that needs to change.
    """
    home = []

    def send(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        home.append(kwargs["embeds"].device)
        args, kwargs = tree_map_only(torch.Tensor, lambda it: it.to(arithmetic.device), (args, kwargs))
        return args, kwargs | {"embeds": kwargs["embeds"].to(arithmetic.dtype), "dtype": arithmetic.dtype}

    def fetch(_: Any, __: Any, outputs: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda it: it.to(home[0]), outputs)

    with (
        part.transformer.register_forward_pre_hook(send, with_kwargs=True),
        part.transformer.register_forward_hook(fetch),
        suppress(RuntimeError, TypeError),  # such as a full GPU, or a dtype that it lacks
    ):
        return outputs if (outputs := part(rows))[0].isfinite().all() else None
    return None


def _own(outputs: Any, at: int, length: int) -> tuple[Any, ...]:
    """Cut one row out of a batch's states, pooled embeddings and any masks."""
    states, pooled, *extra = outputs
    masks = ({name: mask[at, None, :length] for name, mask in each.items()} for each in extra)
    return states[at, None, ..., :length, :].cpu(), None if pooled is None else pooled[at, None], *masks


def _rows(prompts: Sequence[Tokens], key: str) -> list[Row]:
    return [tuple(token for token, *_ in chunk) for prompt in prompts for chunk in prompt[key]]


def _looked_up(outputs: Any, rows: list[list[int]]) -> tuple[Any, ...]:
    """Return what the encoder would for one prompt's chunks, from the batch's outputs."""
    states, pooled, *extra = zip(*(outputs()[tuple(row)] for row in rows), strict=True)
    masks = ({name: torch.cat([each[name] for each in found]) for name in found[0]} for found in extra)
    return torch.cat(states), pooled[0], *masks
