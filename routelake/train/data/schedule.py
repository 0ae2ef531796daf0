"""Which rank gets which units in which batch. A unit is a request, or a group that stays together.

Neighbouring units share row groups, and a read decodes those whole. So ranks take stretches of neighbours, and a
shuffle moves blocks of neighbours across the run and then single units within what one rank fetches at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch.distributed as distributed
from numpy.typing import NDArray

from routelake.errors import InputError
from routelake.validation import whole_number

Units = NDArray[np.int64]

_BLOCKS_PER_WINDOW = 16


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


@dataclass(frozen=True)
class Schedule:
    num_units: int
    batch_size: int
    ranks: Ranks
    drop_last: bool
    window: int  # batches that a rank fetches at once
    seed: int | None  # None for no shuffle

    @property
    def num_batches(self) -> int:
        full, rest = divmod(self.num_units, self.batch_size * self.ranks.size)
        return full + (bool(rest) and not self.drop_last)

    def batches(self, epoch: int) -> Iterator[Units]:
        """This rank's."""
        order, sizes, taken = self._order(epoch), self._sizes(), 0
        for first in range(0, len(sizes), self.window):
            window = sizes[first : first + self.window]
            start = taken + window[:, : self.ranks.rank].sum()
            ends = np.cumsum(window[:, self.ranks.rank])
            share = order[start : start + ends[-1]]
            if self.seed is not None:
                share = np.random.default_rng([self.seed, epoch, self.ranks.rank, first + 1]).permutation(share)
            yield from np.split(share, ends[:-1])
            taken += window.sum()

    def _sizes(self) -> NDArray[np.int64]:
        """[batches, ranks]. The last batch is spread over the ranks; the last two, if a rank would go without."""
        world_size = self.ranks.size
        sizes = np.full((self.num_batches, world_size), self.batch_size, np.int64)
        if (excess := sizes.sum() - self.num_units) > 0:
            borrows = self.batch_size > 1 and sizes[-1].sum() - excess < world_size
            tail = sizes[-2:] if borrows else sizes[-1:]
            each, rest = divmod(tail.sum() - excess, tail.size)
            tail[...] = each + (np.arange(tail.size) < rest).reshape(tail.shape)
        return sizes

    def _order(self, epoch: int) -> Units:
        units = np.arange(self.num_units, dtype=np.int64)
        if self.seed is None or not self.num_units:
            return units
        random = np.random.default_rng([self.seed, epoch])
        share = min(self.window * self.batch_size, self.num_units // self.ranks.size)
        block = max(share // _BLOCKS_PER_WINDOW, 1)
        blocks = (units + random.integers(block)) // block  # other neighbours in each epoch
        return np.argsort(random.permutation(blocks[-1] + 1)[blocks], kind="stable")
