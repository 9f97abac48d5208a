"""Keep an adapter on a diffusers pipeline. docs/services.md lists what it survives."""

import inspect
import warnings
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from ..adapters.adapter_file import Adapter, read_adapter
from ..adapters.apply import check_family, find_layers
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
from .origin import is_own_base
from .request_guards import RequestGuards

MARK = "_glyphsafe"  # on a denoiser: its Protection, or None once that was removed


def protect(
    pipe: Any,
    adapter: str | Path,
    *,
    fuse: bool = False,
    when: str = "always",
    prompt_guard: str | None = None,
    image_guard: str | None = None,
    policy: Policy | None = None,
    classifier: str | Path | None = None,
) -> "Protection":
    """Put `adapter`, a file, a folder or `owner/name@revision`, on `pipe`, in place of any earlier one.

    `fuse` adds it to the weights. `when` may be "in doubt". `prompt_guard` may be "swap", "reject" or "log",
    and `image_guard` "blur", "fill", "stop" or "log". `policy` and `classifier` are the Detector's.
    """
    family, denoiser = _denoiser(pipe)
    contents = read_adapter(locate_adapter(adapter))
    if not contents.family.owns(pipe):  # two families can share a LoRA loader
        check_family(contents.header, family, "this pipeline")
    find_layers(networks := Networks(denoiser, pipe, contents.layers), contents)
    _refuse_double(networks, contents)
    watch = RequestGuards(contents, when, prompt_guard, image_guard, policy, classifier)
    if fuse and watch.doubts:
        raise GlyphsafeError("A fused adapter is always on: leave out either fuse or when.")
    if not is_own_base(pipe, denoiser, header := contents.header):
        warnings.warn(
            f"The adapter was trained on {header.base!r} at {header.revision[:19]}, and this pipeline did "
            "not come from those files. Its effect here is unmeasured: run `glyphsafe eval`.",
            stacklevel=2,
        )
    unsteady = (header.settings.get("tuning") or {}).get("steady") is False
    for caveat in filter(
        None, (policy_caveat(header, policy), strength_caveat(header) if unsteady else None)
    ):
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
        self._networks = Networks(denoiser, pipe, watch.adapter.layers)
        self._edit = (FusedAdapter if fuse else HookedAdapter)(self._networks, watch.adapter)
        self._pipes = WeakSet[Any]()

    def __repr__(self) -> str:
        return f"<Protection: {f'{self.layers} of {self.layers} layers' if self.active else 'not active'}>"

    @property
    def layers(self) -> int:
        return len(self._guards.adapter.layers)

    @property
    def active(self) -> bool:
        """Check that the adapter is still in place. If it was lost, the pipeline's next call raises."""
        with suppress(GlyphsafeError):
            if self._installed and len(self._covered_pipelines()) == len(self._pipes):
                for pipe in self._pipes:
                    self._check_encoders(pipe)
                self._edit.check()
                return True
        return False

    def cover(self, pipe: Any) -> Any:
        """Give the guards, and "in doubt", to a pipeline that `from_pipe` made, and return that pipeline."""
        if not self._installed or _denoiser(pipe)[1] is not self._denoiser:
            raise GlyphsafeError("This protection is not on that pipeline's denoiser: call protect().")
        if not hasattr(type(pipe), MARK):
            pipe.__class__ = _guarded_class(pipe.__class__)
        self._pipes.add(pipe)
        return pipe

    def remove(self) -> None:
        """Take the adapter and the guards off, so that the denoiser is the base again."""
        if self._installed:
            self._detach()
            for pipe in self._covered_pipelines():
                pipe.__class__ = pipe.__class__.__base__

    @property
    def _installed(self) -> bool:
        return getattr(self._denoiser, MARK, None) is self

    def _attach(self) -> None:
        self._edit.attach()
        self._hook = self._denoiser.register_forward_pre_hook(self._before_denoising)
        self._mark(self)

    def _detach(self) -> None:
        self._edit.detach()
        self._hook.remove()
        self._mark(None)

    def _covered_pipelines(self) -> list[Any]:
        """Return the covered pipelines that still have this denoiser."""
        family = self._guards.adapter.family
        return [pipe for pipe in self._pipes if uncompiled(family.denoiser_of(pipe)) is self._denoiser]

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
            self._edit.check()
        except GlyphsafeError as error:
            raise GlyphsafeError(f"Protection was lost, so nothing is drawn. {error}") from None


@cache
def _guarded_class(kind: Any) -> Any:
    """Return a subclass whose call runs the guards. It keeps the name, which save_pretrained records."""
    signature = inspect.signature(kind.__call__)

    @wraps(kind.__call__)
    def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        if not (protection := getattr(_denoiser(pipe)[1], MARK, None)):
            raise GlyphsafeError("This pipeline's denoiser was replaced: call protect() again.")
        protection._check()
        protection._check_encoders(pipe)
        given = signature.bind(pipe, *args, **kwargs)
        with checked_call(protection, protection._guards.before(given.arguments)):
            output = kind.__call__(*given.args, **given.kwargs)
        protection._guards.after(given.arguments, output)
        return output

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__, MARK: True})


def _denoiser(pipe: Any) -> tuple[Family, Any]:
    for family in FAMILIES.values():
        if family.owns(pipe) and (denoiser := family.denoiser_of(pipe)) is not None:
            return family, uncompiled(denoiser)
    raise GlyphsafeError(
        f"This {type(pipe).__name__} is not a diffusers pipeline that draws with {SUPPORTED}."
    )


def _refuse_double(networks: Networks, adapter: Adapter) -> None:
    path, (down, _) = next(iter(adapter.layers.items()))
    for name, layer in getattr(networks.get_submodule(path), "lora_A", {}).items():
        if not layer.weight.is_meta and torch.equal(layer.weight, down.to(layer.weight)):
            raise GlyphsafeError(
                f"The adapter is loaded already, as the LoRA {name!r}, and would count twice: "
                f"call pipe.delete_adapters({name!r}) first."
            )
