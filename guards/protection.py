"""Keep an adapter and the guards on a diffusers pipeline. docs/services.md lists what it survives."""

import inspect
import warnings
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from ..adapters.adapter_file import read_adapter
from ..adapters.baking.loaded import BakedEdit
from ..adapters.family import Family
from ..adapters.hub import locate_adapter
from ..adapters.networks import Networks, uncompiled
from ..core.errors import GlyphsafeError
from ..detector.policy import Policy
from .attachment import FusedAdapter, HookedAdapter
from .call import CALL, checked_call
from .denoiser import find_denoiser, require_denoiser
from .fit import caveats_of, check_fit
from .pipeline_call import guarded_call, turn
from .request import Request
from .request_guards import RequestGuards
from .subclass import enter_subclass, leave_subclass

MARK = "_glyphsafe"  # on a denoiser: its Protection, or None once that was removed


def protect(
    pipe: Any,
    adapter: str | Path | None = None,
    *,
    fuse: bool = False,
    when: str = "always",
    prompt_guard: str | None = None,
    image_guard: str | None = None,
    policy: Policy | None = None,
    classifier: str | Path | None = None,
    on_block: str = "raise",
    redraws: int = 0,
) -> "Protection":
    """Protect `pipe`, in place of any earlier protection. Its output then has records, as `glyphsafe`.

    `adapter` is a file, a folder, `owner/name@revision`, or None for the guards alone, which suit any
    pipeline. `fuse` adds it to the weights. `when` may be "in doubt". `prompt_guard` may be "swap", "reject"
    or "log", and `image_guard` "blur", "fill", "stop" or "log". `policy` and `classifier` are the Detector's.
    With `on_block="withhold"`, a refused image is grey and the batch goes on. A picture with blocked text is
    first drawn again, up to `redraws` times.
    """
    family, denoiser = require_denoiser(pipe)
    contents = None if adapter is None else read_adapter(locate_adapter(adapter))
    watch = RequestGuards(
        contents, when, prompt_guard, image_guard, policy, classifier, on_block, redraws, resolved=True
    )
    if fuse and not contents:
        raise GlyphsafeError("There is no adapter to fuse: leave out fuse.")
    if fuse and watch.doubts:
        raise GlyphsafeError("A fused adapter is always on: leave out either fuse or when.")
    earlier = getattr(denoiser, MARK, None)
    if contents:
        check_fit(pipe, family, denoiser, contents)
        originals = earlier._edit.originals if earlier and isinstance(earlier._edit, FusedAdapter) else {}
        for caveat in caveats_of(pipe, denoiser, contents, policy, originals):
            warnings.warn(caveat, stacklevel=2)
    protection = Protection(denoiser, watch, fuse, pipe)
    if earlier:
        earlier._detach()
    try:
        protection._attach()
    except BaseException:  # such as running out of memory: the pipeline must not be left bare
        if earlier:
            earlier._attach()
        raise
    for each in (pipe, *(earlier._covered_pipelines() if earlier else ())):
        protection.cover(each)
    return protection


class Protection:
    """`protect` returns this. It belongs to the denoiser, and so to every pipeline that shares that."""

    def __init__(self, denoiser: Any, watch: RequestGuards, fuse: bool, pipe: Any = None) -> None:
        self._denoiser, self._guards = denoiser, watch
        self._networks = Networks(denoiser, pipe, watch.adapter.layers if watch.adapter else ())
        kind = FusedAdapter if fuse else HookedAdapter
        self._edit = kind(self._networks, watch.adapter) if watch.adapter else None
        self._baked, self._pipes = BakedEdit(pipe, denoiser), WeakSet[Any]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipes": list(self._pipes)}  # a copied WeakSet would still hold the originals

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pipes=WeakSet(state["_pipes"]))

    def __repr__(self) -> str:
        what = f"{self.layers} of {self.layers} layers" if self._edit else "guards only"
        return f"<Protection: {what if self.active else 'not active'}>"

    @property
    def layers(self) -> int:
        return len(self._guards.adapter.layers) if self._guards.adapter else 0

    @property
    def active(self) -> bool:
        """Check that it is still in place. If it was lost, the pipeline's next call raises."""
        with suppress(GlyphsafeError):
            if self._installed and len(self._covered_pipelines()) == len(self._pipes):
                for pipe in self._pipes:
                    self._check_encoders(pipe)
                self._check()
                return True
        return False

    def cover(self, pipe: Any) -> Any:
        """Give the guards, and "in doubt", to a pipeline that `from_pipe` made, and return that pipeline."""
        if not self._installed or require_denoiser(pipe)[1] is not self._denoiser:
            raise GlyphsafeError("This protection is not on that pipeline's denoiser: call protect().")
        enter_subclass(pipe, _guarded_members)
        self._pipes.add(pipe)
        return pipe

    def remove(self) -> None:
        """Take the adapter and the guards off, so that the denoiser is the base again."""
        if self._installed:
            self._detach()
            for pipe in self._covered_pipelines():
                leave_subclass(pipe)

    @property
    def _installed(self) -> bool:
        return getattr(self._denoiser, MARK, None) is self

    def _attach(self) -> None:
        if self._edit:
            self._edit.attach()
        self._hook = self._denoiser.register_forward_pre_hook(self._before_denoising)
        self._mark(self)

    def _detach(self) -> None:
        if self._edit:
            self._edit.detach()
        self._hook.remove()
        self._mark(None)

    def _covered_pipelines(self) -> list[Any]:
        """Return the covered pipelines that still have this denoiser."""
        return [pipe for pipe in self._pipes if find_denoiser(pipe)[1] is self._denoiser]

    def _mark(self, protection: "Protection | None") -> None:
        setattr(self._denoiser, MARK, protection)
        torch.compiler.reset()  # code that is compiled already would not see a hook come or go

    def _before_denoising(self, *_: Any) -> None:
        if CALL.checked is not self:
            self._check_uncovered_call()

    @torch.compiler.disable
    def _check_uncovered_call(self) -> None:
        if self._guards.guards or self._networks.encoders:
            raise GlyphsafeError(
                "This pipeline shares a protected denoiser, but not its guards: call protection.cover(pipe)."
            )
        self._check()

    def _check_encoders(self, pipe: Any) -> None:
        for name, encoder in self._networks.encoders.items():
            if uncompiled(getattr(pipe, name, None)) is not encoder:
                raise GlyphsafeError(
                    f"This pipeline's {name} is not the one with the gate: call protect() again."
                )

    def _check(self) -> None:
        try:
            if self._edit:
                self._edit.check()
        except GlyphsafeError as error:
            raise GlyphsafeError(f"Protection was lost, so nothing is drawn. {error}") from None

    def _call(self, pipe: Any, family: Family | None, stock: Any, request: Request) -> Any:
        def draw(bypass: bool, /, **changes: Any) -> Any:
            with turn(pipe):
                if not self._installed:  # checking would hook its adapter on again
                    raise GlyphsafeError(
                        "The protection was replaced or removed during this call: call again."
                    )
                self._check()
                self._check_encoders(pipe)
                with checked_call(self, bypass):
                    return request.call(stock, **changes)

        return guarded_call(self._guards, request, family, draw, self._baked.holds)


def _guarded_members(kind: Any) -> dict[str, Any]:
    @wraps(kind.__call__)
    def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        family, denoiser = find_denoiser(pipe)
        if not (protection := getattr(denoiser, MARK, None)):
            raise GlyphsafeError("This pipeline's denoiser was replaced: call protect() again.")
        stock = partial(kind.__call__, pipe)
        return protection._call(pipe, family, stock, Request(inspect.signature(stock), args, kwargs))

    return {"__call__": call}
