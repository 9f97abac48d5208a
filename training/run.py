"""What every method works with: a base that is loaded in two stages, the cache, and the team."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..adapters.base import Base
from ..adapters.device import choose_device
from ..adapters.errors import GlyphsafeError
from ..adapters.families.family import Conditioning
from ..adapters.model import Model
from ..adapters.team import Team
from ..toxicbench.detect.ocr import Reader
from ..toxicbench.store import cache_folder
from .cache import Cache, Tensors
from .recipe import Running

Item = TypeVar("Item")
BUDGET = 40.0  # gigabytes


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def encoding_batch(base: Base) -> int:
    return 8 if base.large else 64


def make_room() -> None:
    """A model that is no longer used is still held by reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()


@dataclass
class Run:
    base: Base
    settings: Running
    seed: int
    team: Team
    device: str
    dtype: torch.dtype
    cache: Cache

    def __post_init__(self) -> None:
        self._encoded: dict[str, tuple[Tensors, int]] = {}

    @classmethod
    def start(
        cls,
        base: Base,
        settings: Running,
        seed: int = 0,
        device: str | None = None,
        cache: str | Path | None = None,
        budget: float = BUDGET,
    ) -> "Run":
        if not budget > 0:
            raise GlyphsafeError("The cache's budget must be a number above zero.")
        team, base = Team.join(device), base.held(settings.quantise)
        device, dtype = choose_device(team.device or device, settings.precision)
        folder = cache_folder(cache)
        libraries = [version(name) for name in ("diffusers", "transformers")]
        identity = base.fingerprint, dict(base.sampling), torch.device(device).type, str(dtype), libraries
        return cls(base, settings, seed, team, device, dtype, Cache(folder / "training", budget, identity))

    @cached_property
    def encoders(self) -> Model:
        return self.base.load_encoders(self.device, self.dtype)

    @cached_property
    def model(self) -> Model:
        """The pipeline without its text encoders, which are freed first. Encode every prompt before this."""
        negative = self.cache.get("negative", lambda: self.encoders.encode_negative())
        vars(self).pop("encoders", None)
        make_room()
        return replace(self.base.load(self.device, self.dtype, self.base.encoders()), negative=negative)

    @cached_property
    def reader(self) -> Reader:
        return Reader()

    @property
    def can_read(self) -> bool:
        return all(map(find_spec, ("rapidocr", "onnxruntime")))

    @property
    def encoding_batch(self) -> int:
        return encoding_batch(self.base)

    def encode(self, prompts: Iterable[str]) -> None:
        """Make `prompts` available to `text`."""
        parts = chunks([p for p in dict.fromkeys(prompts) if p not in self._encoded], self.encoding_batch)
        encoded = self.cached("Encoding prompts", parts, lambda part: self.encoders.encode(list(part)))
        for part, tensors in zip(parts, encoded, strict=True):
            self._encoded |= {prompt: (tensors, row) for row, prompt in enumerate(part)}

    def text(self, prompts: Iterable[str]) -> Conditioning:
        rows = [self._encoded[prompt] for prompt in prompts]
        return {
            name: torch.stack([part[name][row] for part, row in rows]).to(self.device) for name in rows[0][0]
        }

    def cached(self, title: str, jobs: Sequence[Any], make: Callable[[Any], Tensors]) -> list[Tensors]:
        """`make(job)` for each job, which is all that decides it. A machine's processes share the work."""

        def get(job: Any) -> Tensors:
            return self.cache.get((title, job), partial(make, job))

        for job in jobs:  # so that making room spares them
            if self.cache.has((title, job)):
                get(job)
        mine = [
            job
            for job in jobs[self.team.local_rank :: self.team.local_size]
            if not self.cache.has((title, job))
        ]
        for done, job in enumerate(self.team.bar(mine, title, "batches") if mine else ()):
            size = sum(tensor.nbytes for tensor in get(job).values())
            if not done:
                self.cache.reserve(size * (len(mine) - 1) * self.team.local_size)
        self.team.gather(None)
        return [get(job) for job in jobs]
