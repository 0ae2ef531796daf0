"""What has been fetched for DuckDB: rollups, as they were corrected, and the footers and positions of token files."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from cachetools import LRUCache

_CACHED_BYTES = 512 << 20


class Sized(Protocol):
    @property
    def size(self) -> int: ...


Item = TypeVar("Item", bound=Sized)


class FileCache:
    """Safe in threads. Its keys name what never changes, so all snapshots of a lake can share one."""

    def __init__(self) -> None:
        self._items: LRUCache[Hashable, Any] = LRUCache(_CACHED_BYTES, attrgetter("size"))
        self._lock = threading.Lock()

    def get(self, key: Hashable, fetch: Callable[[], Item]) -> Item:
        with self._lock:
            item: Item | None = self._items.get(key)
        if item is None:
            item = fetch()
            with self._lock, suppress(ValueError):  # it is larger than the cache
                self._items[key] = item
        return item
