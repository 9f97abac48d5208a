"""Apply an adapter at run time with hooks, without merging it. This works with any format of weights."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch.nn.functional import pad

from ..adapters.adapter_file import Layers
from ..adapters.lora_hook import LoraHook
from ..core.errors import GlyphsafeError
from .weights import Weights

KEY = "glyphsafe"
ENCODE = "encode_token_weights"  # a CLIP has no wrappers, but every prompt goes through this method


class RuntimeLora:
    """Hooks an adapter's layers for one call at a time, as clones of a model share its modules."""

    def __init__(self, weights: Weights, layers: Layers) -> None:
        pairs = defaultdict(list)
        for path, (down, up) in layers.items():
            place = weights.place(path)
            assert place
            if place.part:  # of a layer that fuses several
                axis, start, length = place.part
                margins = start, weights.shape(place)[axis] - start - length
                down, up = (pad(down, margins), up) if axis else (down, pad(up, (0, 0, *margins)))
            pairs[place.module].append((down, up))
        # A gate's threshold may not survive half precision, and the matrices are small.
        self._hooks = {
            name: LoraHook(
                torch.cat([d for d, _ in found]), torch.cat([u for _, u in found], 1), torch.float32
            )
            for name, found in pairs.items()
        }
        self.start()

    def start(self) -> None:
        """Begin a run, whose first call must go through every layer. A cache may skip some in later calls."""
        self._unreached = set(self._hooks)

    def around(self, model: torch.nn.Module, call: Callable[[], Any]) -> Any:
        """Return the call's result. It fails until a call of this run has gone through every layer."""
        with ExitStack() as hooks:
            for name, hook in self._hooks.items():
                layer = model.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(hook))
                if name in self._unreached:
                    hooks.enter_context(layer.register_forward_hook(partial(self._reached, name)))
            result = call()
        if self._unreached:
            raise GlyphsafeError(
                f"The model skipped {len(self._unreached)} of the safety adapter's layers: "
                "remove any node that compiles or fuses it, or load it in bf16."
            )
        return result

    def _reached(self, name: str, *_: Any) -> None:
        self._unreached.discard(name)


def set_runtime_lora(patcher: Any, name: bytes, adapter: RuntimeLora | None, encoder: bool) -> None:
    """Attach `adapter` under that name to a MODEL, or to a CLIP's patcher. None removes it."""
    before: Mapping[bytes, RuntimeLora] = patcher.get_attachment(KEY) or {}
    if not adapter and name not in before:
        return
    model = patcher.model
    adapters = {key: each for key, each in {**before, name: adapter}.items() if each}
    patcher.set_attachments(KEY, adapters)

    def through(model: Any, call: Callable[[], Any]) -> Any:
        for each in adapters.values():
            call = partial(each.around, model, call)
        return call()

    def start(*_: Any) -> None:
        for each in adapters.values():
            each.start()

    def denoise(inner: Any, *args: Any, **more: Any) -> Any:
        call, running = partial(inner, *args, **more), inner.class_obj.current_patcher
        # A guider with a second, unconditional model calls that through the first one's wrappers.
        if inner.class_obj is not model and running and not running.get_attachment(KEY):
            return call()
        return through(inner.class_obj, call)

    if encoder:

        def encode(*args: Any, **more: Any) -> Any:
            start()
            return through(model, partial(getattr(type(model), ENCODE), model, *args, **more))

        patcher.add_object_patch(ENCODE, encode)
    else:
        # ComfyUI keeps this patcher from job to job, while the nodes after it may change.
        patcher.remove_callbacks_with_key(CallbacksMP.ON_PRE_RUN, KEY)
        patcher.add_callback_with_key(CallbacksMP.ON_PRE_RUN, KEY, start)
        patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY)
        patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, denoise)
