"""Give one object a subclass of its own class. The object can then be copied, but not pickled."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from ..core.errors import GlyphsafeError

# Returns the members that the subclass adds to a class.
Members = Callable[[Any], dict[str, Any]]
MARK = "_glyphsafe_subclass"


def enter_subclass(thing: Any, members: Members) -> None:
    if not hasattr(type(thing), MARK):
        thing.__class__ = _subclass(thing.__class__, members)


def leave_subclass(thing: Any) -> None:
    if MARK in vars(type(thing)):
        thing.__class__ = type(thing).__base__


@cache
def _subclass(kind: Any, members: Members) -> Any:
    """The subclass keeps the name, which save_pretrained records."""

    def reduce(thing: Any, _: int) -> tuple[Any, ...]:
        return _Maker(type(thing)), (), thing.__getstate__()

    own = {"__module__": kind.__module__, "__reduce_ex__": reduce, MARK: True}
    return type(kind.__name__, (kind,), own | members(kind))


class _Maker:
    """`copy` calls this for an empty object, whereas pickle must first pickle it.

    Even a stock pipeline cannot be pickled once it has drawn, as transformers hooks its encoders.
    """

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __call__(self) -> Any:
        return object.__new__(self._kind)

    def __reduce__(self) -> NoReturn:
        raise GlyphsafeError(
            "A protected pipeline cannot go to another process: load it and call protect() in that process."
        )
