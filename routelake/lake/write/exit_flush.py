"""Flushing the writers that are still open when the interpreter exits or SIGTERM arrives."""

import atexit
import logging
import multiprocessing.util
import os
import signal
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from routelake import validation
from routelake.errors import RouteLakeError
from routelake.lake.write.batch_queue import SLOW_SECONDS, BatchQueue

logger = logging.getLogger("routelake")

_open: set[BatchQueue] = set()
_hooked_pid = 0


def wants_handler(choice: bool | None) -> bool:
    """The program's choice, or else the environment's, which is for writers that a library opens."""
    if choice is None:
        return validation.switch("ROUTELAKE_HANDLE_SIGTERM", True)
    return validation.flag("handle_sigterm", choice)


def watch(queue: BatchQueue, handle_sigterm: bool) -> None:
    global _hooked_pid
    _open.add(queue)
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        atexit.register(_close_all)
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)  # a forked Process runs no atexit
    if handle_sigterm:
        _swap_handler(signal.SIG_DFL, _on_sigterm)  # a program with a handler of its own decides for itself


def forget(queue: BatchQueue) -> None:
    _open.discard(queue)
    if not _open:
        _swap_handler(_on_sigterm, signal.SIG_DFL)


def _swap_handler(old: Any, new: Any) -> None:
    with suppress(ValueError):  # only the main thread may
        if signal.getsignal(signal.SIGTERM) is old:
            signal.signal(signal.SIGTERM, new)


def _flush(queues: list[BatchQueue]) -> None:
    """Commit for a few seconds, and spool the rest: Kubernetes and Slurm send SIGKILL 30 s after SIGTERM."""
    deadline = time.monotonic() + SLOW_SECONDS
    for queue in queues:
        try:
            queue.flush(max(deadline - time.monotonic(), 0))
        except RouteLakeError as error:
            logger.error("not all routing was committed before the exit: %s", error)


def _close_all() -> None:
    queues = list(_open)
    for queue in queues:
        queue.close()
    _flush(queues)
    for queue in queues:
        queue.halt()
        _open.discard(queue)


def _on_sigterm(*_: object) -> None:
    """Flush, then die of the signal as before. The main thread may be inside `append`, so another does the work."""

    def flush_and_die() -> None:
        queues = list(_open)
        with ExitStack() as pauses:  # they end only in a container's first process, which SIGTERM does not kill
            try:
                for queue in queues:
                    pauses.enter_context(queue.paused())
                _flush(queues)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=flush_and_die, name="routelake-sigterm").start()


def _after_fork() -> None:
    _open.clear()
    _swap_handler(_on_sigterm, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
