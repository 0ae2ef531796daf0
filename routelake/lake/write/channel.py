"""A pair of pipes that carries calls to the writer's process, and their replies.

Arrays go through shared memory beside them, in a third of a pipe's time. A multiprocessing Connection would copy
each array twice more than a pipe does.
"""

import functools
import io
import mmap
import multiprocessing.connection
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np

from routelake import validation

# A pickle, and the memory of its arrays. They are apart so that a value that cannot be pickled, or unpickled, never
# leaves half a message in the pipe.
Message = tuple[bytes, list[Any]]

BROKEN = (OSError, EOFError, pickle.UnpicklingError)  # how a channel whose other end has gone fails

_SHARED_BYTES = 32 << 20  # for one message, of which the rest takes the pipe. Only what has been used takes memory.


class Channel:
    """One call at a time."""

    DESCRIPTORS = 3

    def __init__(self, incoming: int, outgoing: int, shared: int) -> None:
        """It takes the descriptors over."""
        self._incoming, self._outgoing = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")
        with os.fdopen(shared, "r+b"):
            self._shared = memoryview(mmap.mmap(shared, _SHARED_BYTES))

    @classmethod
    def new(cls) -> tuple["Channel", list[int]]:
        """The caller's end, and the descriptors from which to make the other."""
        with nameless_file() as file:
            file.truncate(_SHARED_BYTES)
            (take_calls, put_calls), (take_replies, put_replies) = os.pipe(), os.pipe()
            return cls(take_replies, put_calls, os.dup(file.fileno())), [take_calls, put_replies, os.dup(file.fileno())]

    def send(self, message: Message) -> None:
        head, buffers = message
        parts, used = [], 0
        for buffer in buffers:
            if (size := buffer.raw().nbytes) <= _SHARED_BYTES - used:
                place, used = slice(used, used + size), used + size
                self._shared[place], buffer = buffer.raw(), place
            parts.append(buffer)
        pickle.dump((head, parts), self._outgoing, 5)
        self._outgoing.flush()

    def receive(self, timeout: float | None = None) -> Message:
        if timeout is not None and not multiprocessing.connection.wait([self._incoming.fileno()], timeout):
            raise TimeoutError("it does not answer")
        head, parts = pickle.load(self._incoming)
        return head, [bytearray(self._shared[part]) if isinstance(part, slice) else part for part in parts]

    def close(self) -> None:
        for part in (self._outgoing.raw, self._incoming):  # what an interrupted call left unsent must not be sent
            with suppress(OSError):
                part.close()


def nameless_file() -> IO[bytes]:
    return open(os.memfd_create("routelake"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def pack(value: Any) -> Message:
    head, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _PlainPickler(head, 5, buffer_callback=buffers.append).dump(value)
    return head.getvalue(), buffers


def unpack(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1])


class _PlainPickler(pickle.Pickler):
    """Sends tensors as arrays, and texts and mappings as the built-in kinds: the other side imports none of them."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        reduce = _reducer(kind)
        return reduce(value) if reduce else NotImplemented


@functools.lru_cache(256)
def _reducer(kind: Any) -> Callable[[Any], Any] | None:
    if hasattr(kind, "detach"):
        return lambda tensor: (np.asarray, (validation.from_tensor(tensor),))
    if issubclass(kind, str):
        return lambda text: (str, (str.__str__(text),))
    if issubclass(kind, Mapping):
        return lambda mapping: (dict, (list(mapping.items()),))
    return None
