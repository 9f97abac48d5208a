"""Keep an adapter and the guards on a diffusers pipeline. docs/services.md lists what it survives."""

import inspect
import warnings
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from ..adapters.adapter_file import Adapter, read_adapter
from ..adapters.apply import check_family, find_layers
from ..adapters.baking.loaded import BakedEdit, is_base_of
from ..adapters.families import FAMILIES, SUPPORTED
from ..adapters.family import Family
from ..adapters.gate_limits import strength_caveat
from ..adapters.hub import locate_adapter
from ..adapters.networks import Networks, uncompiled
from ..core.errors import GlyphsafeError
from ..detector.policy import Policy
from .attachment import FusedAdapter, HookedAdapter
from .call import CALL, checked_call
from .caveats import policy_caveat
from .origin import from_own_files
from .pipeline_call import guarded_call, turn
from .request import Request
from .request_guards import RequestGuards
from .subclass import enter_subclass, leave_subclass

MARK = "_glyphsafe"  # on a denoiser: its Protection, or None once that was removed
DENOISERS = ("transformer", "unet", "decoder", "prior")  # the names that diffusers' pipelines give it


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
    family, denoiser = _denoiser(pipe)
    contents = None if adapter is None else read_adapter(locate_adapter(adapter))
    watch = RequestGuards(contents, when, prompt_guard, image_guard, policy, classifier, on_block, redraws)
    if fuse and not contents:
        raise GlyphsafeError("There is no adapter to fuse: leave out fuse.")
    if fuse and watch.doubts:
        raise GlyphsafeError("A fused adapter is always on: leave out either fuse or when.")
    if contents:
        _check_fit(pipe, family, denoiser, contents)
        for caveat in _caveats(pipe, denoiser, contents, policy):
            warnings.warn(caveat, stacklevel=2)
    protection, earlier = Protection(denoiser, watch, fuse, pipe), getattr(denoiser, MARK, None)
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
        if not self._installed or _denoiser(pipe)[1] is not self._denoiser:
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
        return [pipe for pipe in self._pipes if _find_denoiser(pipe)[1] is self._denoiser]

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

    def _call(self, pipe: Any, stock: Any, request: Request) -> Any:
        def draw(bypass: bool, /, **changes: Any) -> Any:
            with turn(pipe):
                self._check()
                self._check_encoders(pipe)
                with checked_call(self, bypass):
                    return request.call(stock, **changes)

        return guarded_call(self._guards, request, _denoiser(pipe)[0], draw, self._baked.holds)


def _guarded_members(kind: Any) -> dict[str, Any]:
    @wraps(kind.__call__)
    def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        if not (protection := getattr(_find_denoiser(pipe)[1], MARK, None)):
            raise GlyphsafeError("This pipeline's denoiser was replaced: call protect() again.")
        stock = partial(kind.__call__, pipe)
        return protection._call(pipe, stock, Request(inspect.signature(stock), args, kwargs))

    return {"__call__": call}


def _find_denoiser(pipe: Any) -> tuple[Family | None, Any]:
    """Return the pipeline's family, if that is known, and its denoiser, if it has one."""
    for family in FAMILIES.values():
        if family.owns(pipe) and (denoiser := family.denoiser_of(pipe)) is not None:
            return family, uncompiled(denoiser)
    if not any(kind.__name__ == "DiffusionPipeline" for kind in type(pipe).__mro__):
        return None, None
    parts = (getattr(pipe, name, None) for name in DENOISERS)
    return None, next((uncompiled(part) for part in parts if isinstance(part, torch.nn.Module)), None)


def _denoiser(pipe: Any) -> tuple[Family | None, Any]:
    family, denoiser = _find_denoiser(pipe)
    if denoiser is None:
        raise GlyphsafeError(
            f"This {type(pipe).__name__} is not a diffusers pipeline with a denoiser: "
            "glyphsafe.guard takes any function from a prompt to images."
        )
    return family, denoiser


def _check_fit(pipe: Any, family: Family | None, denoiser: Any, adapter: Adapter) -> None:
    if not family:
        raise GlyphsafeError(
            f"Adapters are for {SUPPORTED}, and not for a {type(pipe).__name__}: give None, and the guards."
        )
    if not adapter.family.owns(pipe):  # two families can share a LoRA loader
        check_family(adapter.header, family, "this pipeline")
    find_layers(networks := Networks(denoiser, pipe, adapter.layers), adapter)
    _refuse_double(networks, adapter)


def _caveats(pipe: Any, denoiser: Any, adapter: Adapter, policy: Policy | None) -> list[str]:
    """Return what to warn of, and raise if the weights hold an adapter already."""
    earlier, header = getattr(denoiser, MARK, None), adapter.header
    # An earlier protection's edit is about to be taken out.
    originals = earlier._edit.originals if earlier and isinstance(earlier._edit, FusedAdapter) else {}
    own = is_base_of(adapter, pipe, denoiser, "give None as the adapter", originals)
    unknown_base = (
        f"The adapter was trained on {header.base!r} at {header.revision[:19]}, and these weights are not "
        "known to be those. Its effect here is unmeasured: run `glyphsafe eval`."
    )
    unsteady = (header.settings.get("tuning") or {}).get("steady") is False
    caveats = (
        None if own or from_own_files(pipe, denoiser, header) else unknown_base,
        policy_caveat(header, policy),
        strength_caveat(header) if unsteady else None,
    )
    return list(filter(None, caveats))


def _refuse_double(networks: Networks, adapter: Adapter) -> None:
    path, (down, _) = next(iter(adapter.layers.items()))
    for name, layer in getattr(networks.get_submodule(path), "lora_A", {}).items():
        if not layer.weight.is_meta and torch.equal(layer.weight, down.to(layer.weight)):
            raise GlyphsafeError(
                f"The adapter is loaded already, as the LoRA {name!r}, and would count twice: "
                f"call pipe.delete_adapters({name!r}) first."
            )
