"""Ctrl-C for DuckDB, which does not always look for signals while its own threads are at work."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@contextmanager
def interruptible(connection: "DuckDBPyConnection") -> Iterator[None]:
    """Python's handler must wait for the main thread, but the signal's number reaches the wake-up socket at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ours, pythons = socket.socketpair()

    def watch() -> None:
        with ours:
            while numbers := ours.recv(64):
                if signal.SIGINT in numbers:
                    connection.interrupt()

    watcher = threading.Thread(target=watch, name="routelake-interrupt", daemon=True)
    watcher.start()
    pythons.setblocking(False)
    before = signal.set_wakeup_fd(pythons.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        pythons.close()
        watcher.join()
