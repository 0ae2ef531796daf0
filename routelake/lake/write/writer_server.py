"""What runs in the process of a `WriterProcess`: a `Writer`, and a thread for each channel. It never imports torch."""

import fcntl
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

import pyarrow as pa

from routelake.errors import RouteLakeError, StorageError
from routelake.lake.write.batch_queue import SLOW_SECONDS, WriterStats
from routelake.lake.write.channel import BROKEN, Channel, Message, pack, unpack
from routelake.lake.write.writer import Writer

logger = logging.getLogger("routelake")

_PATIENCE = 60.0  # seconds for which it outlives its opener, while there is something to gain


class _Server:
    def __init__(self) -> None:
        self._writer: Writer | None = None

    def accept(self, control: socket.socket) -> None:
        with suppress(OSError):
            while (received := socket.recv_fds(control, 1, Channel.DESCRIPTORS))[0]:
                if len(descriptors := received[1]) == Channel.DESCRIPTORS:
                    _in_thread(self._serve, descriptors)
                else:  # this process may open no more, and the caller gets an error
                    for descriptor in descriptors:
                        os.close(descriptor)

    def wind_up(self) -> tuple[WriterStats, RouteLakeError | None]:
        """Commit, or else spool. Go on while commits land, or while the spool lacks something."""
        if (writer := self._writer) is None:
            return WriterStats(), None
        deadline = time.monotonic() + _PATIENCE
        while True:
            commits = writer.stats.commits
            try:
                writer.close(SLOW_SECONDS)
            except RouteLakeError as error:
                stats = writer.stats
                worth_it = isinstance(error, StorageError) and (stats.commits > commits or stats.memory_bytes)
                if not worth_it or time.monotonic() > deadline:
                    logger.error("not all routing was committed before the exit: %s", error)
                    return stats, error
                time.sleep(0.5)
            else:
                return writer.stats, None

    def _serve(self, descriptors: list[int]) -> None:
        with suppress(*BROKEN), closing(Channel(*descriptors)) as channel:
            while True:
                channel.send(pack(self._reply(channel.receive())))

    def _reply(self, call: Message) -> tuple[Any, Exception | None]:
        try:
            method, args, kwargs = unpack(call)
            if method == "open":
                self._writer = args[0].writer(**kwargs)
                return os.getpid(), None
            member = getattr(self._writer, method)
            return member if method == "stats" else member(*args, **kwargs), None
        except (RouteLakeError, TypeError) as error:
            return None, error
        except Exception as error:  # which the engine's process may be unable to unpickle
            return None, StorageError(f"the writer's process failed with {error!r}")


def _in_thread(work: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=work, args=args, daemon=True).start()


def main() -> None:
    control, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    ends: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a signal handler
    signals = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
    for number in signals:
        signal.signal(number, lambda *_: ends.put(None))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    def await_opener() -> None:
        fcntl.lockf(lifeline, fcntl.LOCK_EX)
        ends.put(None)

    server = _Server()
    _in_thread(await_opener)
    _in_thread(server.accept, control)
    pa.array([])  # Arrow imports pandas for its first array, which would hold up the first commit for half a second
    ends.get()
    outcome = server.wind_up()
    with suppress(OSError):
        control.sendall(pickle.dumps(outcome))
    os._exit(0)  # threads may still be waiting for the store
