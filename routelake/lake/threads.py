"""Threads, and locks that survive a fork.

Store calls, encoding and decoding release the GIL, so they run side by side. A fork, such as a DataLoader's, copies
every lock as it is, but not the thread that would have released it.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pyarrow as pa

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16
_LOT = 32

# For the environment of our own processes, in which rows come and go in pieces of megabytes. By default glibc hands
# each piece back, and the next is faulted in anew.
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TOP_PAD_": str(64 << 20)}


class PerProcess(Generic[Result]):
    """Call it for this process's own `make()`. Neither a fork nor a pickle hands that on."""

    def __init__(self, make: Callable[[], Result]) -> None:
        self._make = make
        self._made: dict[int, Result] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)

    def __call__(self) -> Result:
        if (pid := os.getpid()) not in self._made:
            self._made.setdefault(pid, self._make())
        return self._made[pid]


def new_lock() -> "threading.Lock":
    """`threading.Lock`, under a name that can be pickled."""
    return threading.Lock()


if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """With a lock for each object and process. Python 3.11 has one for all objects, and later ones have none."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            values = vars(instance)
            with values.setdefault(f"_{self.attrname}_lock", PerProcess(new_lock))():
                if self.attrname not in values:
                    values[self.attrname] = self.func(instance)
            return values[self.attrname]


@PerProcess
def one_core() -> threading.Semaphore:
    """Hold it while encoding or decoding, and never while waiting.

    More such threads than cores only take the GIL and the caches from each other.
    """
    return threading.Semaphore(num_cores())


def num_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1


_lasting_pools: PerProcess[dict[int, ThreadPoolExecutor]] = PerProcess(dict)  # by their size


def map_on_cores(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """For work that waits for nothing, so it may not be nested. Calls are served in the order in which they come.

    The threads last, since the allocators keep memory for each: new ones would fault it in again, and then strand it.
    """
    size, pools = min(threads, num_cores()), _lasting_pools()
    pool = pools.get(size) or pools.setdefault(size, ThreadPoolExecutor(size, "routelake-core"))
    return _map_in(pool, function, items)


@functools.cache
def make_forks_wait_for_arrow() -> None:
    """Arrow imports pandas when it first makes an array, and holds a lock of its own for that half second."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lambda: pa.array([]))


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], threads: int = MAX_THREADS) -> list[Result]:
    """Each call has threads of its own, so it may be nested, and used after a fork."""
    items = list(items)
    if len(items) > 1:
        with ThreadPoolExecutor(min(threads, len(items)), "routelake") as pool:
            return _map_in(pool, function, items)
    return [function(item) for item in items]


def in_lots(items: Sequence[Item], threads: int) -> list[Sequence[Item]]:
    """Neighbours together, in enough lots to keep so many threads busy. Each hand-over is a fight for the GIL."""
    size = min(math.ceil(len(items) / (2 * threads)), _LOT) or 1
    return [items[first : first + size] for first in range(0, len(items), size)]


def _map_in(pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    try:
        results = pool.map(function, items)
    except RuntimeError:  # No pool takes work once the interpreter is exiting, and the last flush runs then.
        results = map(function, items)
    return list(results)
