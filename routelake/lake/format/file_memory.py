"""Memory to encode token files into. malloc would keep it for the one thread, so it is mapped.

Fresh pages took a quarter of a busy writer's time. So while any large file is in memory, the mappings of those that
have gone are used again. With the last such file, all go back to the system.
"""

import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa

_LARGE = 4 << 20

# Only the files that are in memory hold it.
_spare: Callable[[], deque[mmap.mmap] | None] = lambda: None  # noqa: E731


def allocate(size: int) -> pa.Buffer:
    """At least this many bytes, of which only those that are written take memory."""
    global _spare
    if size < _LARGE:
        return pa.py_buffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    if (spare := _spare()) is None:
        _spare = weakref.ref(spare := deque[mmap.mmap]())
    memory = _fitting(spare, size) or _in_huge_pages(size * 3 // 2)
    view = np.frombuffer(memory, np.uint8)
    weakref.finalize(view, spare.append, memory).atexit = False
    return pa.py_buffer(view)


def _fitting(spare: deque[mmap.mmap], size: int) -> mmap.mmap | None:
    """One that does not fit is given up, so that there are never more mappings than there were files at once."""
    with suppress(IndexError):
        if size <= len(memory := spare.pop()) <= 3 * size:
            return memory
    return None


def _in_huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
