"""A process that writes, and ends badly: python -m tests.lake.write.dying_writer LAKE HOW."""

import atexit
import itertools
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import routelake
from tests.lake.common import rows, tokens, watched


def append(writer, *numbers):
    for number in numbers:
        writer.append(str(number), tokens(6), rows(5, seed=number))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_after(lake, calls):
    """Commit pairs of requests, saying so, until that many calls to the store have been made."""
    run, counter = lake.run("run"), itertools.count(1)
    with watched(lake, lambda *_: next(counter) == calls and kill()), run.writer() as writer:
        for pair in range(100):
            append(writer, 2 * pair, 2 * pair + 1)
            writer.flush()
            os.write(1, b"+")


def with_failing(lake, method, stores):
    """Leave two batches in the spool. If `stores`, the failing call does its work and only its reply is lost."""
    original = getattr(lake._store, method)

    def failing(*arguments):
        if stores:
            original(*arguments)
        raise routelake.StorageError("down")

    writer = lake.run("run").writer()
    setattr(lake._store, method, failing)
    for number in (0, 1):
        append(writer, number)
        with suppress(routelake.StorageError):
            writer.flush()
    return writer


def main(url, how):
    lake = routelake.Lake(url)
    if how.isdigit():
        killed_after(lake, int(how))
    elif how == "killed-with-the-store-down":
        with_failing(lake, "put", stores=False)
        kill()
    elif how == "killed-after-a-lost-reply":
        with_failing(lake, "put_if_absent", stores=True)
        kill()
    elif how == "sigterm-while-appending":
        writer = lake.run("run").writer(batch_age=3600)
        for number in itertools.count():
            append(writer, number)
            os.write(1, b"+")
            if number == 3:
                os.kill(os.getpid(), signal.SIGTERM)
    elif how == "exit-with-the-store-down":
        atexit.register(lambda: print(threading.active_count(), "thread"))  # runs after the writer's handler
        append(with_failing(lake, "put", stores=False), 2)
    else:
        append(lake.run("run").writer(batch_age=3600), 0, 1)
        if how == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
