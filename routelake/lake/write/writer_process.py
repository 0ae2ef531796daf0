"""A writer in a process of its own: the side that the engine holds. `writer_server` is the other."""

import array
import asyncio
import atexit
import os
import pickle
import select
import socket
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Self

from routelake.errors import InputError, StorageError
from routelake.lake.threads import KEEP_HEAP
from routelake.lake.write.batch_queue import WriterStats
from routelake.lake.write.channel import BROKEN, Channel, nameless_file, pack, unpack
from routelake.lake.write.writer import Writer

if TYPE_CHECKING:
    from routelake.lake.run import Run

# The first process only forks and exits, so the writer's is nobody's child: engines stop by killing their descendants.
_START = "import os; os.fork() and os._exit(0); from routelake.lake.write.writer_server import main; main()"
_STATS_SECONDS = 0.5  # after this, `stats` gives the last figures that it had
_EXIT_SECONDS = 25.0  # how long our exit waits for the process, which then goes on alone


class WriterProcess:
    """`run.writer(**options)` in a process of its own, so that encoding and uploads never hold the engine's GIL.

    It stands wherever a `Writer` does, and is safe to share between threads. However the process that opened it ends,
    it commits or spools what it was given, and exits.
    """

    def __init__(self, run: "Run", **options: Any) -> None:
        if run._store.url.startswith("memory://"):
            raise InputError("a memory:// lake cannot be shared with another process: use run.writer()")
        self.run = run
        self.pid = 0  # of the writer's process
        self._opener = os.getpid()
        self._stats = WriterStats()
        self._idle: dict[int, list[Channel]] = {}  # by process id. Each call has one to itself, so none waits.
        self._lifeline = _locked_file()
        # It carries new channels there, and the process's outcome back.
        self._control, theirs = socket.socketpair()
        self._control.settimeout(None)
        atexit.register(self._end)
        try:
            with theirs:
                shared = theirs.fileno(), self._lifeline.fileno()
                paths = os.pathsep.join(path or os.getcwd() for path in sys.path)
                subprocess.run(
                    [sys.executable, "-P", "-c", _START, *map(str, shared)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=shared,
                    env=KEEP_HEAP | dict(os.environ, PYTHONPATH=paths),
                    start_new_session=True,  # out of reach of signals to the engine's process group, such as Ctrl-C
                )
            self.pid = self._call("open", run, **options)
        except BaseException:
            self._end()
            raise

    @property
    def stats(self) -> WriterStats:
        """It never waits for another call, and never raises: a process that does not answer keeps its last figures."""
        with suppress(StorageError):
            self._stats = self._call("stats")
        return self._stats

    def append(self, *args: Any, **kwargs: Any) -> None:
        """As `Writer.append`."""
        self._call("append", *args, **kwargs)

    def annotate(self, request_id: str, /, **values: float) -> None:
        self._call("annotate", request_id, **values)

    def log(self, step: int, /, **values: float) -> None:
        self._call("log", step, **values)

    def flush(self, timeout: float | None = None) -> None:
        self._call("flush", timeout)

    async def aflush(self, timeout: float | None = None) -> None:
        await asyncio.to_thread(self.flush, timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, and end the process. If it raises, it can be called again. In a fork of the opener it only flushes."""
        self._call("close" if os.getpid() == self._opener else "flush", timeout)
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _flush_if_holding(self, request_ids: Collection[str]) -> None:
        self._call("_flush_if_holding", list(request_ids))

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            message = pack((method, args, kwargs))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"the arguments of {method} cannot be sent to the writer's process: {error}") from error
        idle, channel = self._idle.setdefault(os.getpid(), []), None
        try:
            with suppress(IndexError):
                channel = idle.pop()
            channel = channel or self._new_channel()
            channel.send(message)
            reply = channel.receive(_STATS_SECONDS if method == "stats" else None)
            idle.append(channel)
        except BaseException as error:  # an interrupt too, after which the channel's replies would be out of step
            if channel:
                channel.close()
            if not isinstance(error, BROKEN):
                raise
            return self._answer_without_process(method, error)
        result, failure = unpack(reply)
        if failure is not None:
            raise failure
        return result

    def _new_channel(self) -> Channel:
        channel, theirs = Channel.new()
        try:
            # Not socket.send_fds, which drops its flags. A stopped process may have left the socket full.
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", theirs)
            self._control.sendmsg([b"+"], [rights], socket.MSG_DONTWAIT)
        except OSError:
            channel.close()
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        return channel

    def _answer_without_process(self, method: str, error: BaseException) -> Any:
        """Answer as a closed `Writer` would, from the outcome that the process left as it ended."""
        try:  # Peeked at, so that it stays for every thread and fork.
            self._stats, failure = pickle.loads(self._control.recv(2**16, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BROKEN:
            raise StorageError(
                f"the writer's process ({self.pid or 'not started'}) cannot be reached ({error}); "
                "if it was killed, what it had not committed or spooled is lost"
            ) from error
        if method in ("open", "append", "annotate", "log"):
            raise InputError("the writer is closed") from None
        if failure is not None and method != "stats":
            raise failure from None
        return self._stats

    def _end(self) -> None:
        if os.getpid() == self._opener:
            atexit.unregister(self._end)
            self._lifeline.close()
            hangup = select.poll()
            hangup.register(self._control, select.POLLHUP)
            hangup.poll(1000 * _EXIT_SECONDS)
            for channel in self._idle.pop(self._opener, ()):
                channel.close()

    def __del__(self) -> None:
        if hasattr(self, "_control"):
            self._control.close()


AnyWriter = Writer | WriterProcess


def _locked_file() -> IO[bytes]:
    """The lock ends with this process. Forks do not inherit it, as they would the end of a pipe."""
    import fcntl

    file = nameless_file()
    fcntl.lockf(file, fcntl.LOCK_EX)
    return file
