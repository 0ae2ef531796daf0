"""A hot tier's client. A tier that is gone, full or slow only makes misses: no call raises, and none waits long."""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from routelake.lake.store import mooncake_process
from routelake.lake.store.hot_address import HotAddress
from routelake.lake.threads import KEEP_HEAP, PerProcess

logger = logging.getLogger("routelake")

MAX_OBJECT_BYTES = 128 << 20
CALL_SECONDS = 3.0  # without a byte of the answer; then the client is ended, and another begun later
START_SECONDS = 5.0  # how long a reader waits for its first client. For later ones it does not wait.

_CALL_BYTES = 32 << 20
_CALL_KEYS = 512
_GIVE_UP_SECONDS = 60.0  # on a client that neither starts nor fails
_FIRST_BACKOFF, _MAX_BACKOFF = 1.0, 30.0

_SETTINGS = {"MC_STORE_CLIENT_SETUP_RETRIES": "3", **KEEP_HEAP}

_clients: "PerProcess[dict[tuple[str, bool], HotClient]]" = PerProcess(dict)
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def hot_client(url: str, for_writing: bool = False) -> "HotClient":
    """This process's. The one for writing lends the tier its memory, and is called only from the background."""
    return _clients().setdefault((url, for_writing), HotClient(url, for_writing))


class HotClient:
    def __init__(self, url: str, for_writing: bool) -> None:
        self.url = url
        self.trouble = ""  # why the last call was not answered
        self._for_writing = for_writing
        self._lock = threading.Lock()
        self._process: _Process | None = None
        self._backoff = self._retry_at = 0.0

    def connect(self) -> bool:
        """Try now, whatever happened before, and wait for the outcome."""
        self._retry_at = 0.0
        return self._call("has", ["routelake"], patient=True) is not None

    def put(self, objects: Mapping[str, Sequence[Any]]) -> list[bool]:
        """Each object is given in pieces, which are contiguous buffers. It returns which were stored."""
        pieces = {key: list(map(pickle.PickleBuffer, parts)) for key, parts in objects.items()}
        return self._call("put", pieces) or [False] * len(objects)

    def replace(self, objects: Mapping[str, bytes]) -> bool:
        return bool(self._call("replace", objects))

    def get(self, keys: Sequence[str], sizes: Sequence[int] | None = None) -> Iterator[bytes]:
        """Empty where it is absent. Give the sizes of objects that may be large."""
        for some in _shares(keys, sizes):
            yield from self._call("get", some) or [b""] * len(some)

    def has(self, keys: Sequence[str]) -> list[bool]:
        """Mooncake then keeps those from eviction for a few seconds."""
        return [found for some in _shares(keys) for found in self._call("has", some) or [False] * len(some)]

    def remove(self, keys: Sequence[str]) -> None:
        for some in _shares(keys):
            self._call("remove", some)

    def remove_matching(self, pattern: str) -> int | None:
        """How many keys matched the regular expression. None if the master did not answer."""
        count = self._call("remove_matching", pattern)
        return None if count is None or count < 0 else int(count)

    def _call(self, method: str, argument: Any, patient: bool = False) -> Any:
        with self._lock:
            try:
                process = self._ready_process(patient or self._for_writing)
                return process.call((method, argument)) if process else None
            except BaseException as error:  # an interrupt too, after which the replies would be out of step
                if self._process:
                    self._process.end()
                self._process = None
                if not isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    raise
                self._note_failure(error)
                return None

    def _ready_process(self, patient: bool) -> "_Process | None":
        if self._process is None:
            if time.monotonic() < self._retry_at:
                return None
            self._process = _Process(HotAddress.parse(self.url), self._for_writing)
        process = self._process
        if not process.is_ready:
            patience = _GIVE_UP_SECONDS if patient else 0 if self._backoff else START_SECONDS
            if not process.await_start(patience):
                return None
            self.trouble, self._backoff = "", 0.0
        return process

    def _note_failure(self, error: Exception) -> None:
        is_news, self.trouble = not self.trouble, "its client has died" if isinstance(error, EOFError) else str(error)
        if is_news:
            logger.warning("the hot tier %s is not used until it answers: %s", self.url, self.trouble)
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF) or _FIRST_BACKOFF
        self._retry_at = time.monotonic() + self._backoff


class _Process:
    """It ends when its socket is closed, so at the latest with this process."""

    def __init__(self, address: HotAddress, lends: bool) -> None:
        self.is_ready = False
        self._begun = time.monotonic()
        self._socket, theirs = socket.socketpair()
        _sockets.add(self._socket)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._socket.settimeout(CALL_SECONDS)
        self._stream = self._socket.makefile("rwb")
        paths = os.pathsep.join(path or os.getcwd() for path in sys.path)
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", mooncake_process.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if "MC_LOG_LEVEL" in os.environ else subprocess.DEVNULL,  # it logs every miss
                pass_fds=[theirs.fileno()],
                env=_SETTINGS | dict(os.environ, PYTHONPATH=paths),
                start_new_session=True,
            )
        self._send((address.master, address.port, address.protocol, address.device, lends * address.memory_mib << 20))

    def await_start(self, seconds: float) -> bool:
        """Wait until it is that old at most."""
        if wait([self._socket], max(self._begun + seconds - time.monotonic(), 0)):
            if failure := pickle.load(self._stream):
                raise OSError(failure)
            self.is_ready = True
        elif time.monotonic() >= self._begun + _GIVE_UP_SECONDS:
            raise TimeoutError("its client does not start")
        return self.is_ready

    def call(self, message: Any) -> Any:
        self._send(message)
        return pickle.load(self._stream)

    def end(self) -> None:
        self._child.kill()
        self._child.wait()
        self._socket.close()
        with suppress(OSError):
            self._stream.close()

    def _send(self, message: Any) -> None:
        pickle.dump(message, self._stream, 5)
        self._stream.flush()


def _shares(keys: Sequence[str], sizes: Sequence[int] | None = None) -> Iterator[list[str]]:
    """The keys, in lists that are each small enough for one call."""
    share: list[str] = []
    held = 0
    for key, size in zip(keys, sizes or [0] * len(keys), strict=True):
        if share and (held + size > _CALL_BYTES or len(share) == _CALL_KEYS):
            yield share
            share, held = [], 0
        share.append(key)
        held += size
    if share:
        yield share


def _after_fork() -> None:
    """Or a worker that outlives its parent would keep the parent's client, and its memory, alive."""
    for each in list(_sockets):
        if each.fileno() >= 0:
            os.close(each.detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
