"""An `Edit` adds an adapter to stored weights, and notes what rounding leaves of it."""

from contextlib import suppress

import torch

from ...core.errors import GlyphsafeError
from ..adapter_file import Adapter
from ..fingerprint import ENOUGH, edit_share, weight_digests
from ..gate_limits import check_rounding
from .record import BakedLayer

LOADED_AS = torch.bfloat16, torch.float16, torch.float8_e4m3fn
CURE = "bake a copy of the base that has more precision, or use protect()"


class Edit:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.layers: dict[str, BakedLayer] = {}
        self.dtypes, self.surviving = set[str](), 1.0
        self.precisions = dict.fromkeys(map(_name, LOADED_AS), True)

    def add(self, path: str, weight: torch.Tensor) -> torch.Tensor:
        """Return a layer's weight with its edit, in the same dtype, or raise if that cannot hold it."""
        down, up = (matrix.float() for matrix in self._adapter.layers[path])
        if not weight.is_floating_point() or weight.shape != (len(up), down.shape[1]):
            raise GlyphsafeError(f"The weight of {path!r} is quantised, or has another shape: {CURE}.")
        wanted = weight.float().addmm(up, down)
        baked = wanted.to(weight.dtype)
        self.surviving = min(self.surviving, self._checked_share(path, weight, baked, wanted))
        for dtype in LOADED_AS:
            if self.precisions[_name(dtype)] and dtype != weight.dtype:
                self.precisions[_name(dtype)] = self._survives(
                    path, weight.to(dtype), baked.to(dtype), wanted
                )
        self.dtypes.add(_name(weight.dtype))
        layer = self.layers.setdefault(path, BakedLayer(before=[], after=[]))  # a variant has it again
        layer.before = sorted({*layer.before, *weight_digests(weight)})
        layer.after = sorted({*layer.after, *weight_digests(baked)})
        return baked

    def _survives(self, path: str, before: torch.Tensor, after: torch.Tensor, wanted: torch.Tensor) -> bool:
        with suppress(GlyphsafeError):
            return self._checked_share(path, before, after, wanted) > 0
        return False

    def _checked_share(
        self, path: str, before: torch.Tensor, after: torch.Tensor, wanted: torch.Tensor
    ) -> float:
        if not after.float().isfinite().all():
            raise GlyphsafeError(f"The edit of {path!r} overflows {_name(after.dtype)}: {CURE}.")
        if not (share := edit_share(before, after, *self._adapter.layers[path])) >= ENOUGH:
            raise GlyphsafeError(
                f"Only {max(share, 0):.0%} of the edit of {path!r} survives {_name(after.dtype)}: {CURE}."
            )
        check_rounding(self._adapter, path, after.float(), wanted, CURE)
        return share


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
