"""Where a run computes, caches and shows its progress. `train` and ComfyUI's Build node each make one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from ...core.distributed import ProcessGroup
from .cache import Cache, Tensors

Item = TypeVar("Item")


@dataclass
class Runtime:
    device: str
    dtype: torch.dtype  # that the denoiser computes in
    cache: Cache
    micro_batch: int = 1  # how many prompts go through the denoiser together
    processes: ProcessGroup = field(default_factory=ProcessGroup)
    autocast: bool = False  # whether a gate's training states are recorded in bfloat16, on a CPU

    @property
    def float64_device(self) -> str:
        """The device for linear algebra in float64, which Apple's and Intel's GPUs may lack."""
        return self.device if torch.device(self.device).type == "cuda" else "cpu"

    def track(self, items: Sequence[Item], title: str, done: int = 0) -> Iterable[Item]:
        """Yield the items, with a progress bar and the time left. `done` counts those of an earlier run."""
        return self.processes.bar(items, title, "steps", initial=done, total=done + len(items))

    def cached(self, title: str, keys: Sequence[Any], make: Callable[[Any], Tensors]) -> list[Tensors]:
        """Return `make(key)` for each key, from the cache if possible. Processes share the work."""
        processes = self.processes

        def get(key: Any) -> Tensors:
            return self.cache.get((title, key), partial(make, key))

        # Reading an entry marks it as in use, so that the new ones do not evict it.
        done = len([get(key) for key in keys if self.cache.has((title, key))])
        own = keys[processes.local_rank :: processes.local_size]
        missing = [key for key in own if not self.cache.has((title, key))]
        for count, key in enumerate(self.track(missing, title, done) if missing else ()):
            size = sum(tensor.nbytes for tensor in get(key).values())
            if not count:  # so that a cache that is too small fails now, and not after hours
                self.cache.reserve(size * (len(missing) - 1) * processes.local_size)
        processes.gather(None)
        return [get(key) for key in keys]
