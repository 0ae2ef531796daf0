"""Running store calls, encoding and decoding side by side. All three release the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16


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
