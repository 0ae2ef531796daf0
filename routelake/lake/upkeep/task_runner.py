"""How upkeep spreads its heavy part: over this machine's cores, or wherever a caller's `TaskRunner` sends it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from routelake.lake.threads import parallel_map

# Runs a picklable function over picklable items, each perhaps more than once, and yields the results in order.
TaskRunner = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

_THREADS = min(max(os.cpu_count() or 1, 2), 4)  # each holds a whole token file in memory
_ITEMS_AT_ONCE = 256


def locally(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    for first in range(0, len(items), _ITEMS_AT_ONCE):
        yield from parallel_map(function, items[first : first + _ITEMS_AT_ONCE], _THREADS)
