"""A pair of pipes that carries calls to the writer's process, and their replies.

A multiprocessing Connection would copy each array twice more on the receiving side, where pickle reads it into place.
"""

import functools
import io
import multiprocessing.connection
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from routelake import validation

# A pickle, and the memory of its arrays. They are apart so that a value that cannot be pickled, or unpickled, never
# leaves half a message in the pipe.
Message = tuple[bytes, list[Any]]

BROKEN = (OSError, EOFError, pickle.UnpicklingError)  # how a channel whose other end has gone fails

_PIPE_BYTES = 2**20  # the most that Linux gives without privileges


class Channel:
    """One call at a time."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")

    @classmethod
    def new(cls) -> tuple["Channel", list[int]]:
        """The caller's end, and the descriptors from which to make the other."""
        (take_calls, put_calls), (take_replies, put_replies) = os.pipe(), os.pipe()
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(put_calls, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return cls(take_replies, put_calls), [take_calls, put_replies]

    def send(self, message: Message) -> None:
        pickle.dump(message, self._outgoing, 5)
        self._outgoing.flush()

    def receive(self, timeout: float | None = None) -> Message:
        if timeout is not None and not multiprocessing.connection.wait([self._incoming.fileno()], timeout):
            raise TimeoutError("it does not answer")
        message: Message = pickle.load(self._incoming)
        return message

    def close(self) -> None:
        for part in (self._outgoing.raw, self._incoming):  # what an interrupted call left unsent must not be sent
            with suppress(OSError):
                part.close()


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
