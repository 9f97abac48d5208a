"""Turn an out-of-memory error into one line that names a flag to try."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

from ..core.errors import GlyphsafeError

# torch raises a plain RuntimeError on the CPU, on Apple's GPUs and in some CUDA libraries.
SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _ran_out(error):
            raise
        raise GlyphsafeError(f"Memory ran out: {_cure(click.get_current_context().params)}.") from None


def _ran_out(error: BaseException | None) -> bool:
    while error:  # our own errors wrap the libraries'
        said = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in SIGNS)
        if said or isinstance(error, MemoryError):
            return True
        error = error.__cause__
    return False


def _cure(flags: Mapping[str, Any]) -> str:
    """Choose among the flags that the command has, by the values that it was given."""
    for name in ("batch", "micro_batch"):
        if (flags.get(name) or 1) > 1:
            return f"run it again with --{name.replace('_', '-')} 1"
    if flags.get("precision") == "fp32":
        return "run it again with --precision bf16"
    if flags.get("quantise") is False and not flags.get("comfy"):
        return "run it again with --quantise"
    if "size" in flags and (flags["size"] or 1024) > 512 and not flags.get("comfy"):
        return "run it again with --size 512"
    return "close other programs, or use a smaller base or a larger device"
