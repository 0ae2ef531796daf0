"""A writer in a child process. The child runs this file as a script, and so never imports torch."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from routelake.errors import InputError, RouteLakeError, StorageError
from routelake.lake.write.writer import Writer

if TYPE_CHECKING:
    from routelake.lake.run import Run

_PIPE_BYTES = 2**20  # the most that Linux gives without privileges


class WriterProcess:
    """`run.writer(**options)` in a process of its own, so that encoding and uploads never hold the engine's GIL.

    It can stand wherever a recorder or an adapter takes a writer. If the engine dies, it commits what it was given.
    """

    def __init__(self, run: "Run", **options: Any) -> None:
        if run._store.url.startswith("memory://"):
            raise InputError("a memory:// lake cannot be shared with another process: use run.writer()")
        self.run = run
        self._lock = threading.Lock()
        self._closed = False
        self._child = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path)},
            start_new_session=True,  # Ctrl-C is for the engine, which then closes us
        )
        if sys.platform == "linux" and self._child.stdin:
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(self._child.stdin, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        try:
            self._call("open", run, **options)
        except BaseException:
            self._end()
            raise
        atexit.register(self._end)

    def append(self, *args: Any, **kwargs: Any) -> None:
        self._call("append", *args, **kwargs)

    def annotate(self, request_id: str, /, **values: float) -> None:
        self._call("annotate", request_id, **values)

    def flush(self) -> None:
        self._call("flush")

    def close(self) -> None:
        """Flush, and end the process. If it raises, it can be called again."""
        if not self._closed:
            self._call("close")
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        try:  # apart from the arrays' memory, so that a failure leaves nothing half sent
            message = pickle.dumps((method, args, kwargs), 5, buffer_callback=buffers.append)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"the arguments of {method} cannot be sent to the writer's process: {error}") from error
        calls, replies = self._child.stdin, self._child.stdout
        assert calls and replies
        with self._lock:
            if self._closed:
                raise InputError("the writer is closed")
            try:
                pickle.dump((message, buffers), calls, 5)
                calls.flush()
                failure = pickle.load(replies)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise StorageError(f"the writer's process ended with status {self._child.wait()}") from error
            except BaseException:  # interrupted, so the replies are out of step with the calls
                self._end()
                raise
        if failure is not None:
            raise failure

    def _end(self) -> None:
        self._closed = True
        atexit.unregister(self._end)
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with suppress(OSError):
                pipe.close()
        self._child.wait()


AnyWriter = Writer | WriterProcess


def _serve() -> None:
    """Answer each call with None or its error. At the end of the input, the writer's exit handler commits."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # so that nothing printed is taken for a reply
    writer = None
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
        while True:
            message, buffers = pickle.load(sys.stdin.buffer)
            failure: Exception | None = None
            try:
                method, args, kwargs = pickle.loads(message, buffers=buffers)
                if method == "open":
                    writer = args[0].writer(**kwargs)
                else:
                    getattr(writer, method)(*args, **kwargs)
            except (RouteLakeError, TypeError) as error:
                failure = error
            except Exception as error:  # which the engine's process may be unable to unpickle
                failure = StorageError(f"the writer's process failed with {error!r}")
            replies.write(pickle.dumps(failure))


if __name__ == "__main__":
    _serve()
