"""Attach an adapter to a model, as forward hooks or fused into the weights, and check that it stays there.

Neither way uses peft, so calls such as `set_adapters` and `unload_lora_weights` cannot switch it off.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..adapters.adapter_file import Adapter
from ..adapters.apply import find_layers
from ..adapters.fingerprint import ENOUGH, edit_share, loaded_weight
from ..adapters.gate_limits import check_range, check_rounding
from ..adapters.lora_hook import LoraHook
from ..adapters.networks import Networks
from ..core.errors import GlyphsafeError
from .class_patch import patch_class, restore_class

SAMPLED = 256  # how many values of a fused weight are compared on each call, to notice a change


class _CallState(threading.local):
    """What the hooks need to know about the pipeline call that their thread is running."""

    def __init__(self) -> None:
        self.checked_by: object = None  # the Protection that has checked this call
        self.bypass = False  # skip the adapter, because the prompts are clearly harmless
        self.ran: dict[str, bool] = {}  # whether each hooked layer has been called
        self.adapter = {"skipped": False}  # in a dict, which compiled code can write to


CALL = _CallState()


@contextmanager
def checked_call(protection: object, bypass: bool) -> Iterator[None]:
    outer = CALL.checked_by, CALL.bypass, CALL.adapter["skipped"]
    CALL.checked_by, CALL.bypass, CALL.adapter["skipped"] = protection, bypass, False
    try:
        yield
    finally:
        CALL.checked_by, CALL.bypass, CALL.adapter["skipped"] = outer


def was_bypassed() -> bool:
    """Tell whether any of the current call ran without the adapter. A rewritten prompt ends a bypass."""
    return CALL.bypass or CALL.adapter["skipped"]


class HookedAdapter:
    """Adds the LoRA's output to each layer's at run time. The weights are unchanged, at any precision."""

    def __init__(self, networks: Networks, adapter: Adapter) -> None:
        self._networks, self._adapter = networks, adapter
        self._hooks: dict[str, _CheckedHook] = {}

    def attach(self) -> None:
        """Hook every layer that is not hooked yet, such as one that a quantiser has replaced."""
        modules = find_layers(self._networks, self._adapter)
        _refuse_fused_projections(self._networks, self._adapter)
        _refuse_overflow(self._networks, self._adapter)
        for path, module in modules.items():
            if (hook := self._hooks.get(path)) and hook.is_on(module):
                continue
            if hook:
                hook.remove()
            self._hooks[path] = _CheckedHook(
                path, module, _owner(self._networks, path), *self._adapter.layers[path]
            )

    check = attach

    def detach(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()


class _CheckedHook:
    """A LoRA hook that raises if the layer's parent module runs but skips the layer."""

    def __init__(self, path: str, module: Any, owner: Any, down: torch.Tensor, up: torch.Tensor) -> None:
        self._path, self._module, self._lora = path, module, LoraHook(down, up)
        # torch.compile reuses one block's code for another if their classes match, and ignores hooks. With
        # a class of its own, a hooked layer cannot be given the code of a layer that has no hook.
        patch_class(module)
        # The block's number is dropped, or each block would be recompiled, up to torch's recompile limit.
        self._slot = re.sub(r"\.\d+(?=\.)", "", path)
        self._hooks = [
            module.register_forward_hook(self._add),
            owner.register_forward_pre_hook(self._expect),
            owner.register_forward_hook(self._confirm),
        ]

    def is_on(self, module: Any) -> bool:
        return self._hooks[0].id in module._forward_hooks

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        restore_class(self._module)

    def _add(self, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        CALL.ran[self._slot] = True
        if CALL.bypass:
            CALL.adapter["skipped"] = True
            return output
        return self._lora(module, inputs, output)

    def _expect(self, *_: Any) -> None:
        CALL.ran[self._slot] = False

    def _confirm(self, *_: Any) -> None:
        if not CALL.ran[self._slot]:
            raise GlyphsafeError(
                f"The model ran without calling {self._path!r}, so it skipped the adapter: "
                "with this attention processor or cache, use protect(..., fuse=True)."
            )


class FusedAdapter:
    """Merges the adapter into the weights, and keeps the original weights in CPU memory."""

    def __init__(self, networks: Networks, adapter: Adapter) -> None:
        self._networks, self._adapter = networks, adapter
        self.originals: dict[str, torch.Tensor] = {}
        self._samples: dict[str, torch.Tensor] = {}

    def attach(self) -> None:
        _refuse_fused_projections(self._networks, self._adapter)
        _refuse_overflow(self._networks, self._adapter)
        weights = self._weights()
        self.originals = {path: weight.to("cpu", copy=True) for path, weight in weights.items()}
        with ExitStack() as undo:
            undo.callback(self.detach)
            for path, weight in weights.items():
                wanted = self._shifted(path, weight.float(), torch.add)
                weight.copy_(wanted)
                check_rounding(self._adapter, path, weight.float(), wanted, "leave out fuse=True")
            try:
                self.check()
            except GlyphsafeError as error:
                raise GlyphsafeError(f"{error} This dtype rounds it away: leave out fuse=True.") from None
            undo.pop_all()

    def check(self) -> None:
        """Raise unless the adapter is still in the weights. Only those that have changed are measured."""
        _refuse_overflow(self._networks, self._adapter)
        for path, weight in self._weights().items():
            sample = weight.flatten()[:: weight.numel() // SAMPLED | 1].to("cpu", torch.float32, copy=True)
            if path in self._samples and torch.equal(sample, self._samples[path]):
                continue
            if not (share := self._share(path, weight)) >= ENOUGH:
                raise GlyphsafeError(f"Only {max(share, 0):.0%} of the adapter is in the weight of {path!r}.")
            self._samples[path] = sample

    def detach(self) -> None:
        """Restore the weights exactly or, if something else has changed them since, subtract the adapter."""
        for path, weight in self._weights().items():
            original = self.originals[path].to(weight.device)
            if torch.equal(weight.float(), self._shifted(path, original, torch.add).float()):
                weight.copy_(original)
            elif self._share(path, weight) >= ENOUGH:
                weight.copy_(self._shifted(path, weight, torch.sub))
        self.originals, self._samples = {}, {}

    def _weights(self) -> dict[str, torch.Tensor]:
        weights = {}
        for path, module in find_layers(self._networks, self._adapter).items():
            if (weight := loaded_weight(module)) is None:
                raise GlyphsafeError(
                    f"The weight of {path!r} is quantised or offloaded layer by layer, so a fused adapter "
                    "cannot be checked: reload the pipeline, and leave out fuse=True."
                )
            weights[path] = weight
        return weights

    def _shifted(self, path: str, weight: torch.Tensor, by: Callable[..., torch.Tensor]) -> torch.Tensor:
        down, up = (matrix.to(weight.device, torch.float32) for matrix in self._adapter.layers[path])
        return by(weight.float(), up @ down).to(weight.dtype)

    def _share(self, path: str, weight: torch.Tensor) -> float:
        return edit_share(self.originals[path], weight, *self._adapter.layers[path])


def _owner(networks: Networks, path: str) -> Any:
    return networks.get_submodule(path.rpartition(".")[0])


def _refuse_overflow(networks: Networks, adapter: Adapter) -> None:
    holder = next(iter(networks.encoders.values()), networks.denoiser)
    check_range(adapter.header, holder.dtype, "load the pipeline in bfloat16 or float32")


def _refuse_fused_projections(networks: Networks, adapter: Adapter) -> None:
    """Raise if `fuse_qkv_projections` has replaced the adapter's layers with fused copies.

    An older attention class keeps its flag when it is unfused, so its processor is checked too.
    """
    for owner in (_owner(networks, path) for path in adapter.layers):
        if getattr(owner, "fused_projections", False) and (
            hasattr(owner, "unfuse_projections") or "Fused" in type(owner.processor).__name__
        ):
            raise GlyphsafeError(
                "fuse_qkv_projections() bypasses the adapter's layers: "
                "undo it, or call protect(..., fuse=True) before it."
            )
