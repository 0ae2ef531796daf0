"""A socket that carries calls to the writer's process, and their replies.

multiprocessing.connection would copy each array twice more on the receiving side, where pickle reads it into place.
"""

import io
import pickle
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from routelake import validation

# A pickle, and the memory of its arrays. They are apart so that a value that cannot be pickled, or unpickled, never
# leaves half a message in the socket.
Message = tuple[bytes, list[Any]]

BROKEN = (OSError, EOFError, pickle.UnpicklingError)  # how a channel whose other end has gone fails

_BUFFER_BYTES = 2**20  # so that the sender of a long request seldom waits; the kernel may give less


class Channel:
    """One call at a time."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        self.connection = connection
        self._incoming, self._outgoing = connection.makefile("rb"), connection.makefile("wb")

    def send(self, message: Message) -> None:
        pickle.dump(message, self._outgoing, 5)
        self._outgoing.flush()

    def receive(self) -> Message:
        message: Message = pickle.load(self._incoming)
        return message

    def close(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # also for forks that hold a copy of it
        for part in (self._outgoing, self._incoming, self.connection):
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
        if hasattr(type(value), "detach"):
            return np.asarray, (validation.from_tensor(value),)
        if isinstance(value, str):
            return str, (str.__str__(value),)
        if isinstance(value, Mapping):
            return dict, (list(value.items()),)
        return NotImplemented
