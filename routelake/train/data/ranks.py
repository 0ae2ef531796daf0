"""The data-parallel ranks that share a loader's requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as distributed

from routelake.errors import InputError, RouteLakeError
from routelake.validation import whole_number

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    collective: bool  # they are those of torch.distributed's default group, which they may talk through

    @classmethod
    def of(cls, rank: int | None, world_size: int | None) -> "Ranks":
        if rank is None and world_size is None:
            if distributed.is_available() and distributed.is_initialized():
                return cls(distributed.get_rank(), distributed.get_world_size(), distributed.get_world_size() > 1)
            return cls(0, 1, False)
        if rank is None or world_size is None:
            raise InputError("give both rank and world_size, or neither to take them from torch.distributed")
        size = whole_number("world_size", world_size, 1)
        return cls(whole_number("rank", rank, 0, size - 1), size, False)

    def from_the_first(self, work: Callable[[], Result]) -> Result:
        """Where the ranks can talk, only the first does the work, and all get its result or its error."""
        if not self.collective:
            return work()
        message: list[Any] = [None]
        if self.rank == 0:
            try:
                message[0] = work()
            except RouteLakeError as error:
                message[0] = error
        outcome = message[0]
        distributed.broadcast_object_list(message, src=0)
        outcome = message[0] if self.rank else outcome
        if isinstance(outcome, RouteLakeError):
            raise outcome
        result: Result = outcome
        return result
