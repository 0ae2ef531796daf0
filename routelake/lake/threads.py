"""Running store calls, encoding and decoding side by side. All three release the GIL."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16

_cores: dict[int, threading.Semaphore] = {}  # by process id: a permit may have been held at a fork


def one_core() -> threading.Semaphore:
    """Hold it while encoding or decoding, and never while waiting.

    More such threads than cores only take the GIL and the caches from each other.
    """
    if (pid := os.getpid()) not in _cores:
        count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        _cores.setdefault(pid, threading.Semaphore(count or 1))
    return _cores[pid]


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], threads: int = MAX_THREADS) -> list[Result]:
    """Each call has threads of its own, so it may be nested, and used after a fork."""
    items = list(items)
    if len(items) > 1:
        with ThreadPoolExecutor(min(threads, len(items)), "routelake") as pool:
            try:
                results = pool.map(function, items)
            except RuntimeError:
                pass  # No thread starts once the interpreter is exiting, and the last flush runs then.
            else:
                return list(results)
    return [function(item) for item in items]
