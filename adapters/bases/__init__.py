"""A base is the model that an adapter is made for. `find_base` turns a user's name for one into a `Base`."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

from ...core.errors import GlyphsafeError
from ..family import Sampling
from .base import MINIATURES, Base
from .locate import find_pretrained
from .mini.base import find_miniature
from .single_file import find_checkpoint


def find_base(
    spec: str | Path, config: str | None = None, *, quantised: bool = False, sampling: Sampling | None = None
) -> Base:
    """Resolve a miniature, a diffusers folder, a Hub id, or a checkpoint file that `config` completes.

    Call this once, where a command begins, and pass the result on. `sampling` overrides the base's own.
    """
    if quantised:
        import_module("torchao")  # so that its absence is reported before the model is downloaded
    spec, path = str(spec), Path(spec).expanduser()
    base: Base
    if spec not in MINIATURES and path.is_file():
        base = find_checkpoint(path, config)
    elif config:
        raise GlyphsafeError(f"--config goes with a single checkpoint file, and {spec} is not one.")
    else:
        base = find_miniature(spec) if spec in MINIATURES else find_pretrained(spec)
    return replace(base, quantised=quantised).sampled(sampling or {})
