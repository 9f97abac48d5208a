"""Give one object its own subclass, to change how it is called without affecting other instances.

Python looks `__call__` up on the class, so it cannot be replaced on the object. A patched object can be
copied, but not pickled.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from ..core.errors import GlyphsafeError

MARK = "_glyphsafe_subclass"


def patch_class(instance: Any, wrap_call: Callable[[Any], Any] | None = None) -> None:
    """Move it to a subclass. `wrap_call` takes the original class and returns the new `__call__`."""
    if not hasattr(type(instance), MARK):
        instance.__class__ = _subclass(instance.__class__, wrap_call)


def restore_class(instance: Any) -> None:
    if MARK in vars(type(instance)):
        instance.__class__ = type(instance).__base__


@cache
def _subclass(original: Any, wrap_call: Callable[[Any], Any] | None) -> Any:
    def reduce(instance: Any, _: int) -> tuple[Any, ...]:
        return _CopyOnly(type(instance)), (), instance.__getstate__()

    members = {"__module__": original.__module__, "__reduce_ex__": reduce, MARK: True}
    if wrap_call:
        members["__call__"] = wrap_call(original)
    return type(original.__name__, (original,), members)  # save_pretrained records the class's name


class _CopyOnly:
    """A constructor that `copy` can call, but that raises a helpful error when pickle tries to store it.

    Even a stock pipeline cannot be pickled after its first call, because transformers hooks its encoders.
    """

    def __init__(self, subclass: Any) -> None:
        self._subclass = subclass

    def __call__(self) -> Any:
        return object.__new__(self._subclass)

    def __reduce__(self) -> NoReturn:
        raise GlyphsafeError(
            "A protected pipeline cannot be pickled: load it and call protect() in that process."
        )
