"""A `ProcessGroup` is the processes that `accelerate launch` started, or just this one without it."""

import atexit
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from tqdm import tqdm

Item = TypeVar("Item")
TIMEOUT = timedelta(hours=6)  # the others wait while one downloads a base, or writes a report


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the processes on this machine
    local_size: int = 1
    device: str | None = None  # the launcher's choice for this process

    @classmethod
    def join(cls, device: str | None) -> "ProcessGroup":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        from accelerate import PartialState

        state = PartialState(cpu=device == "cpu" or not torch.cuda.is_available(), timeout=TIMEOUT)
        atexit.register(state.destroy_process_group)
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(state.process_index, state.num_processes, *local, state.device.type)

    @property
    def is_main(self) -> bool:
        """Only the main process writes results and shows progress bars."""
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's share of `items`."""
        return items[self.rank :: self.size]

    def gather(self, mine: Item) -> list[Item]:
        """Return every process's value, by rank. Each process waits here for all the others."""
        if self.size == 1:
            return [mine]
        from accelerate.utils import gather_object

        return gather_object([mine])

    def from_main(self, mine: Any) -> Any:
        """Return the main process's value in every process."""
        return self.gather(mine if self.is_main else None)[0]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def bar(self, items: Iterable[Any] | None, title: str, unit: str, **options: Any) -> tqdm:
        return tqdm(items, desc=title, unit=f" {unit}", mininterval=1, disable=not self.is_main, **options)
