"""What has been fetched for DuckDB: rollups, as they were corrected, and the footers of token files."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from cachetools import LRUCache, cached

_CACHED_BYTES = 512 << 20
# A parsed footer takes a dozen times its bytes, and to touch that much new memory costs more than parsing it again.
_PARSED_FOOTERS = 16


class FileCache:
    """Safe in threads. Its keys name what never changes, so all snapshots of a lake can share one.

    `fetched(key, make)` and `parsed(key, make)` call `make` unless they remember its result.
    """

    def __init__(self) -> None:
        self.fetched: Callable[[Hashable, Callable[[], bytes]], bytes] = _remembering(LRUCache(_CACHED_BYTES, len))
        self.parsed = _remembering(LRUCache(_PARSED_FOOTERS))


def _remembering(cache: LRUCache[Hashable, Any]) -> Callable[[Hashable, Callable[[], Any]], Any]:
    return cached(cache, key=lambda key, make: key, lock=threading.Lock())(lambda key, make: make())
