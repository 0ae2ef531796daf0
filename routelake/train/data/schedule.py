"""Which rank gets which units in which batch. A unit is a request, or a group that stays together.

Neighbouring units share row groups, and a read decodes those whole. So ranks take stretches of neighbours, and a
shuffle moves blocks of neighbours across the run and then single units within what one rank fetches at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from routelake.train.data.ranks import Ranks

Units = NDArray[np.int64]

_BLOCKS_PER_WINDOW = 16


@dataclass(frozen=True)
class Neighbours:
    """How the units lie in the files."""

    places: Units  # of each unit, counted along one file after another
    block: int  # units that are worth fetching together


@dataclass(frozen=True)
class Schedule:
    num_units: int
    batch_size: int
    ranks: Ranks
    drop_last: bool
    window: int  # batches that a rank fetches at once
    seed: int | None  # None for no shuffle
    neighbours: Neighbours | None = None  # None deals as version 0.1 did, for the states that it saved

    @property
    def num_batches(self) -> int:
        full, rest = divmod(self.num_units, self.batch_size * self.ranks.size)
        return full + (bool(rest) and not self.drop_last)

    def batches(self, epoch: int) -> Iterator[Units]:
        """This rank's."""
        order, sizes, taken = self._order(epoch), self._sizes(), 0
        for first in range(0, len(sizes), self.window):
            window = sizes[first : first + self.window]
            dealt, start = order[taken : taken + window.sum()], window[:, : self.ranks.rank].sum()
            ends = np.cumsum(window[:, self.ranks.rank])
            if self.neighbours and self.seed is None:
                dealt = dealt[np.argsort(self.neighbours.places[dealt])]
            share = dealt[start : start + ends[-1]]
            if self.seed is None:
                share = np.sort(share)
            else:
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
        if self.neighbours:
            units = self.neighbours.places
            block = max(block, min(self.neighbours.block, share, self.window * self.batch_size // 2))
        blocks = (units + random.integers(block)) // block  # other neighbours in each epoch
        return np.lexsort((units, random.permutation(blocks.max() + 1)[blocks]))
