"""A disk cache for tensors that are expensive to compute, with a size limit."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ...core.digests import digest_of
from ...core.errors import GlyphsafeError
from ...core.files import atomic

Tensors = dict[str, torch.Tensor]
SUFFIX = ".cached.safetensors"


class Cache:
    """Each file is named by a digest of its inputs. The least recently used files are evicted first."""

    def __init__(self, folder: Path, gigabytes: float, identity: object) -> None:
        self._folder, self._budget, self._identity = folder, gigabytes * 1e9, identity
        self._used: dict[Path, int] = {}

    def has(self, key: object) -> bool:
        return self.path(key).exists()

    def get(self, key: object, make: Callable[[], Tensors]) -> Tensors:
        """Return the tensors for `key`, making them if need be. They are memory-mapped from the file."""
        path = self.path(key)
        try:
            tensors = load_file(path)
        except (OSError, SafetensorError):
            self.put(key, make())
            tensors = load_file(path)
        path.touch()
        self._used[path] = path.stat().st_size
        return tensors

    def put(self, key: object, tensors: Tensors) -> None:
        self.reserve(sum(tensor.nbytes for tensor in tensors.values()))
        with atomic(self.path(key)) as draft:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, draft)

    def reserve(self, more: int) -> None:
        """Evict files to make room for `more` bytes, or raise if that is not enough."""
        if (needed := more + sum(self._used.values())) > self._budget:
            raise GlyphsafeError(
                f"This run needs a cache of {needed / 1e9:.3g} GB, over the budget of "
                f"{self._budget / 1e9:g} GB: raise --cache-budget, or ask for fewer prompts in a --recipe."
            )
        self._folder.mkdir(parents=True, exist_ok=True)
        others = []
        for path in set(self._folder.glob(f"*{SUFFIX}")) - self._used.keys():
            with suppress(FileNotFoundError):  # another process is making room too
                others.append((path.stat().st_mtime, path.stat().st_size, path))
        for _, size, path in sorted(others, reverse=True):
            if (needed := needed + size) > self._budget:
                path.unlink(missing_ok=True)
        if more > (free := shutil.disk_usage(self._folder).free):
            raise GlyphsafeError(
                f"The cache needs {more / 1e9:.3g} GB more in {self._folder}, which has {free / 1e9:.3g} GB: "
                "make room, or choose another --cache."
            )

    def path(self, key: object) -> Path:
        return self._folder / f"{digest_of(self._identity, key)}{SUFFIX}"
