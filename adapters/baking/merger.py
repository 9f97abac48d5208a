"""A `Merger` adds an adapter to stored weights, and measures how much of it survives rounding."""

import math

import torch

from ...core.errors import GlyphsafeError
from ..adapter_file import Adapter
from ..fingerprint import ENOUGH, changed_rows, edit_share, weight_digests
from ..gate_limits import check_rounding, overflows
from .record import BakedLayer, marked

LOADED_AS = torch.bfloat16, torch.float16, torch.float8_e4m3fn
ROWS = 256  # sampled from each layer, to judge those dtypes
CURE = "bake a copy of the base that has more precision, or use protect()"


class Merger:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.layers: dict[str, BakedLayer] = {}
        self.dtypes, self.surviving = set[str](), 1.0
        self.precisions = {_name(dtype): not overflows(adapter.header, dtype) for dtype in LOADED_AS}

    def add(self, path: str, weight: torch.Tensor) -> torch.Tensor:
        """Return a layer's weight with the adapter merged in, or raise if its dtype cannot hold it."""
        down, up = self._adapter.layers[path]
        if not weight.is_floating_point() or weight.shape != (len(up), down.shape[1]):
            raise GlyphsafeError(f"The weight of {path!r} is quantised, or has another shape: {CURE}.")
        wanted = merged(weight, down, up)
        baked = wanted.to(weight.dtype)
        check_rounding(self._adapter, path, baked, wanted, CURE)
        # The share is not a number if the weight overflowed.
        if not ENOUGH <= (share := edit_share(weight, baked, down, up)) < math.inf:
            kept = max(0, share) if math.isfinite(share) else 0
            raise GlyphsafeError(
                f"Only {kept:.0%} of the adapter's change to {path!r} survives {_name(baked.dtype)}: {CURE}."
            )
        self.surviving = min(self.surviving, share)
        self.dtypes.add(_name(weight.dtype))
        for dtype in LOADED_AS:
            self.precisions[_name(dtype)] &= self._survives(path, weight, baked, wanted, dtype)
        layer = self.layers.setdefault(path, BakedLayer(before=[], after=[]))  # a variant has it again
        layer.after = sorted({*layer.after, *weight_digests(baked)})
        if path in marked(self._adapter.layers):
            layer.before = sorted({*layer.before, *weight_digests(weight)})
        return baked

    def _survives(
        self, path: str, weight: torch.Tensor, baked: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype
    ) -> bool:
        (down, up), gate = self._adapter.layers[path], self._adapter.header.gate
        try:
            if gate and path in (gate.layer, gate.second_layer):
                check_rounding(self._adapter, path, baked.to(dtype), wanted, CURE)
        except GlyphsafeError:
            return False
        rows = changed_rows(up, ROWS)
        return ENOUGH <= edit_share(weight[rows].to(dtype), baked[rows].to(dtype), down, up[rows]) < math.inf


def merged(weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Return `weight + up @ down` in float32."""
    return weight.float().addmm(up.float(), down.float())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
