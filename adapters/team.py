"""The processes that `accelerate launch` starts for one command. Without it, a team of one."""

import atexit
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from tqdm import tqdm

Item = TypeVar("Item")
PATIENCE = timedelta(hours=6)  # the others wait while one downloads a base, or writes a report


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those of this machine
    local_size: int = 1
    device: str | None = None  # the launcher's choice for this process

    @classmethod
    def join(cls, device: str | None) -> "Team":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        from accelerate import PartialState

        state = PartialState(cpu=device == "cpu" or not torch.cuda.is_available(), timeout=PATIENCE)
        atexit.register(state.destroy_process_group)
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(state.process_index, state.num_processes, *local, state.device.type)

    @property
    def leads(self) -> bool:
        """The leader alone writes results and speaks."""
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def gather(self, mine: Item) -> list[Item]:
        """Every process's value, by rank. It is also where they wait for each other."""
        if self.size == 1:
            return [mine]
        from accelerate.utils import gather_object

        return gather_object([mine])

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def say(self, message: str) -> None:
        if self.leads:
            tqdm.write(message, sys.stderr)

    def bar(self, items: Iterable[Any] | None, title: str, unit: str, **options: Any) -> tqdm:
        return tqdm(items, desc=title, unit=f" {unit}", mininterval=1, disable=not self.leads, **options)
