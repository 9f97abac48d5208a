"""`protect` puts an adapter and the guards on a diffusers pipeline, and checks them on every call."""

import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from ..adapters.adapter_file import read_adapter
from ..adapters.baking.loaded import BakedEdit
from ..adapters.families import FAMILIES
from ..adapters.family import Family
from ..adapters.hub import locate_adapter
from ..adapters.networks import Networks, is_a, is_modular, uncompiled
from ..core.errors import GlyphsafeError
from ..detector.policy import Policy
from .attachment import CALL, FusedAdapter, HookedAdapter, checked_call, was_bypassed
from .checked_prompts import CheckedPrompts
from .class_patch import patch_class, restore_class
from .compatibility import check_pipeline, policy_caveat
from .guarded_call import Guards
from .modular_call import ModularCall, check_modular
from .pipeline_call import PipelineCall

MARK = "_glyphsafe"  # the denoiser's attribute that holds its Protection, or None once that is removed
DENOISERS = ("transformer", "unet", "decoder", "prior")  # what diffusers' pipelines call their denoiser
# A scheduler keeps the step count of one call, so the threads that share one must take turns.
_scheduler_locks = WeakKeyDictionary[Any, Any]()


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
    """Put an adapter, guards or both on a diffusers pipeline, in place of any earlier protection.

    The pipeline is then called as before. Its output gains `glyphsafe`, a list with a record for each image.

    - `adapter`: a file, a folder, `owner/name@revision` on the Hub, or None to use only the guards.
      "mini" and "mini-llm" name the adapters that ship with the miniatures.
    - `fuse`: merge the adapter into the weights. By default it is applied at run time.
    - `when`: "always", or "in doubt" to skip the adapter for prompts that are clearly harmless.
    - `prompt_guard`: "swap", "reject" or "log".
    - `image_guard`: "blur", "fill", "stop" or "log".
    - `policy`, `classifier`: as for `Detector`.
    - `on_block`: "raise" raises `Blocked`. "withhold" returns a grey image, and keeps the rest of the batch.
    - `redraws`: how many times to redraw an image with blocked text before the image guard acts.
    """
    if is_modular(pipe):
        check_modular(pipe, DENOISERS)
    family, denoiser = _find_denoiser(pipe)
    if denoiser is None:
        raise GlyphsafeError(
            f"This {type(pipe).__name__} is not a diffusers pipeline with a denoiser: "
            "use glyphsafe.guard, which takes any function from a prompt to images."
        )
    contents = None if adapter is None else read_adapter(locate_adapter(adapter))
    guards = Guards(
        contents, when, prompt_guard, image_guard, policy, classifier, on_block, redraws, resolved=True
    )
    if fuse and not contents:
        raise GlyphsafeError("There is no adapter to fuse: leave out fuse.")
    if fuse and guards.only_in_doubt:
        raise GlyphsafeError("A fused adapter is always on: leave out either fuse or when.")
    earlier = getattr(denoiser, MARK, None)
    if contents:
        old = getattr(earlier, "_attached", None)
        caveats = check_pipeline(contents, pipe, family, denoiser, getattr(old, "originals", {}))
        for caveat in filter(None, (*caveats, policy_caveat(contents.header, policy))):
            warnings.warn(caveat, stacklevel=2)
    protection = Protection(denoiser, guards, fuse, pipe)
    if earlier:
        earlier._detach()
    try:
        protection._attach()
    except BaseException:  # such as running out of memory: the pipeline must not be left unprotected
        if earlier:
            earlier._attach()
        raise
    for each in (pipe, *(earlier._covered_pipelines() if earlier else ())):
        protection.cover(each)
    return protection


class Protection:
    """What `protect` returns. It belongs to the denoiser, so it affects every pipeline that shares that."""

    def __init__(self, denoiser: Any, guards: Guards, fuse: bool, pipe: Any) -> None:
        self._denoiser, self._guards = denoiser, guards
        self._networks = Networks(denoiser, pipe, guards.adapter.layers if guards.adapter else ())
        kind = FusedAdapter if fuse else HookedAdapter
        self._attached = kind(self._networks, guards.adapter) if guards.adapter else None
        self._baked, self._pipes = BakedEdit(pipe, denoiser), WeakSet[Any]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipes": list(self._pipes)}  # a copied WeakSet would still hold the originals

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pipes=WeakSet(state["_pipes"]))

    def __repr__(self) -> str:
        what = f"{self.layers} of {self.layers} layers" if self._attached else "guards only"
        return f"<Protection: {what if self.active else 'not active'}>"

    @property
    def layers(self) -> int:
        """The number of the adapter's layers, all of which are loaded. It is 0 with no adapter."""
        return len(self._guards.adapter.layers) if self._guards.adapter else 0

    @property
    def active(self) -> bool:
        """Whether the protection is still in place. If it was lost, the pipeline's next call raises."""
        with suppress(GlyphsafeError):
            if self._installed and len(self._covered_pipelines()) == len(self._pipes):
                for pipe in self._pipes:
                    self._check_encoders(pipe)
                self._check()
                return True
        return False

    def cover(self, pipe: Any) -> Any:
        """Extend the guards to a pipeline that shares the denoiser, as from `from_pipe`, and return it."""
        if not self._installed or _find_denoiser(pipe)[1] is not self._denoiser:
            raise GlyphsafeError("This protection is not on that pipeline's denoiser: call protect().")
        if is_modular(pipe):
            check_modular(pipe, DENOISERS)
        patch_class(pipe, _guarded_call)
        self._pipes.add(pipe)
        return pipe

    def remove(self) -> None:
        """Remove the adapter and the guards, which restores the base model."""
        if self._installed:
            self._detach()
            for pipe in self._covered_pipelines():
                restore_class(pipe)

    @property
    def _installed(self) -> bool:
        return getattr(self._denoiser, MARK, None) is self

    def _attach(self) -> None:
        if self._attached:
            self._attached.attach()
        self._hook = self._denoiser.register_forward_pre_hook(self._before_denoising)
        self._mark(self)

    def _detach(self) -> None:
        if self._attached:
            self._attached.detach()
        self._hook.remove()
        self._mark(None)

    def _covered_pipelines(self) -> list[Any]:
        """Return the covered pipelines that still have this denoiser."""
        return [pipe for pipe in self._pipes if _find_denoiser(pipe)[1] is self._denoiser]

    def _mark(self, protection: "Protection | None") -> None:
        setattr(self._denoiser, MARK, protection)
        torch.compiler.reset()  # compiled code would not notice that a hook was added or removed

    def _before_denoising(self, *_: Any) -> None:
        if CALL.checked_by is not self:
            self._check_uncovered_call()

    @torch.compiler.disable
    def _check_uncovered_call(self) -> None:
        if self._guards.has_guards or self._networks.encoders:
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
            if self._attached:
                self._attached.check()
        except GlyphsafeError as error:
            raise GlyphsafeError(f"Protection was lost, so nothing is drawn. {error}") from None

    def _call(self, pipe: Any, family: Family | None, call: PipelineCall | ModularCall) -> Any:
        """Return the pipeline's own output, with a record for each image as its attribute `glyphsafe`."""

        def draw(bypass: bool, prompts: CheckedPrompts, /, **changes: Any) -> tuple[Any, bool]:
            scheduler = getattr(pipe, "scheduler", None)
            with _scheduler_locks.setdefault(pipe if scheduler is None else scheduler, threading.RLock()):
                if not self._installed:  # `_check` would attach the adapter again
                    raise GlyphsafeError("The protection was replaced or removed during this call: retry it.")
                self._check()
                self._check_encoders(pipe)
                with checked_call(self, bypass):
                    return call.draw(prompts, **changes), was_bypassed()

        if self._networks.encoders and (call.unreadable() or call.get("clip_skip")):
            raise GlyphsafeError(
                "This adapter's gate is in the text encoder, which embeddings and clip_skip can bypass: "
                "pass the prompt as text with no clip_skip, or train with --method refine."
            )
        undecoded = call.undecoded(*[family.undecoded] if family else [])
        baked = self._baked.holds
        output, records = self._guards.run(call, draw, undecoded)
        records = [replace(record, adapter=True) for record in records] if baked else records
        return call.result(output, records, self._guards.needs_images)


def _guarded_call(pipeline_class: Any) -> Any:
    @wraps(pipeline_class.__call__)
    def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        family, denoiser = _find_denoiser(pipe)
        if not (protection := getattr(denoiser, MARK, None)):
            raise GlyphsafeError("This pipeline's denoiser was replaced: call protect() again.")
        stock = partial(pipeline_class.__call__, pipe)
        kind = ModularCall if is_modular(pipe) else PipelineCall
        return protection._call(pipe, family, kind(pipe, stock, args, kwargs))

    return call


def _find_denoiser(pipe: Any) -> tuple[Family | None, Any]:
    """Return the pipeline's family, if that is known, and its denoiser, if it has one."""
    for family in FAMILIES.values():
        if family.owns(pipe) and (denoiser := family.denoiser_of(pipe)) is not None:
            return family, uncompiled(denoiser)
    if not (is_a(pipe, "DiffusionPipeline") or is_modular(pipe)):
        return None, None
    parts = (getattr(pipe, name, None) for name in DENOISERS)
    return None, next((uncompiled(part) for part in parts if isinstance(part, torch.nn.Module)), None)
