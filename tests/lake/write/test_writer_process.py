import asyncio
import enum
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import MappingProxyType

import numpy as np
import psutil
import pytest

import routelake
from routelake import InputError, StorageError, Writer
from routelake.lake.write.writer_process import WriterProcess
from tests.lake.common import SHAPE, rows, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FORK = multiprocessing.get_context("fork")

ENGINE = """
import os, sys, time, routelake
from routelake.lake.write.writer_process import WriterProcess
from tests.lake.common import rows, tokens
writer = WriterProcess(routelake.Lake(sys.argv[1]).run("run"), batch_age=3600)
writer.append("a", tokens(6), rows(5))
if not (worker := os.fork()):  # it holds a copy of every socket, and outlives the engine
    os.setsid()
    time.sleep(100)
    os._exit(0)
print(writer.pid, worker, flush=True)
sys.stdin.read()
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


@contextmanager
def hanging_store(folder):
    """A commit reads the manifest first, and a read of a FIFO waits."""
    [manifest] = folder.rglob("run.json")
    data, fifo = manifest.read_bytes(), folder / "fifo"
    os.mkfifo(fifo)
    held = os.open(fifo, os.O_RDWR)
    fifo.replace(manifest)
    try:
        yield
    finally:
        fifo.write_bytes(data)
        fifo.replace(manifest)
        os.write(held, data)
        os.close(held)


def test_it_has_all_that_a_writer_has_and_behaves_alike_when_closed(run):
    assert {name for name in dir(Writer) if name[0] != "_"} <= set(dir(WriterProcess))
    domain = enum.StrEnum("Domain", ["code"]).code
    with WriterProcess(run, batch_age=3600) as writer:
        writer.append("a", tokens(40_001), rows(40_000), labels=MappingProxyType({"domain": domain}))
        assert (writer.stats.queued_batches, writer.stats.commits) == (1, 0)
        asyncio.run(writer.aflush())
        assert (writer.stats.queued_batches, writer.stats.commits) == (0, 1)
    np.testing.assert_array_equal(run.get("a").experts[:-1], rows(40_000))
    assert run.get("a").labels == {"domain": "code"}
    writer.flush()
    writer.close()
    assert writer.stats.commits == 2  # the seal
    with pytest.raises(InputError, match="closed"):
        writer.annotate("a", reward=1)
    eventually(lambda: has_ended(writer.pid))


def test_a_flush_that_waits_holds_up_neither_appends_nor_stats_and_a_timeout_spools(run, tmp_path, spool_folder):
    with WriterProcess(run) as writer, ThreadPoolExecutor(1) as pool, hanging_store(tmp_path / "lake"):
        writer.append("a", tokens(6), rows(5))
        flushing = pool.submit(writer.flush)
        writer.append("b", tokens(6), rows(5))
        with pytest.raises(StorageError, match="the store is slow; the data is in the spool"):
            writer.flush(timeout=0.2)
        eventually(lambda: writer.stats.spool_bytes)
        assert (writer.stats.memory_bytes, flushing.done()) == (0, False)
        assert list(spool_folder.rglob("*.batch"))
    flushing.result()
    assert run.request_ids() == ["a", "b"]


@pytest.mark.parametrize("how", ["tree", "group", "tree with the store down", "exit"])
def test_however_the_engine_ends_the_process_stores_what_it_was_given_and_exits(run, tmp_path, how):
    command = [sys.executable, "-c", ENGINE, tmp_path / "lake"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as engine:
        writer, worker = map(int, engine.stdout.readline().split())
        try:
            assert [child.pid for child in psutil.Process(engine.pid).children(recursive=True)] == [worker]
            if "down" in how:
                (tmp_path / "lake" / "tokens").touch()
            if how == "group":
                os.killpg(engine.pid, signal.SIGTERM)
            elif how == "exit":
                engine.stdin.close()
            else:
                engine.kill()
            eventually(lambda: has_ended(writer))
        finally:
            os.kill(worker, signal.SIGKILL)
    if "down" in how:
        assert run.request_ids() == []
        (tmp_path / "lake" / "tokens").unlink()
        run.writer().close()
    np.testing.assert_array_equal(run.get("a").experts[:-1], rows(5))


def test_sigterm_to_the_process_commits_and_later_appends_are_refused(run):
    with WriterProcess(run, batch_age=3600) as writer:
        writer.append("a", tokens(6), rows(5))
        os.kill(writer.pid, signal.SIGTERM)
        eventually(lambda: has_ended(writer.pid))
        assert run.request_ids() == ["a"]
        with pytest.raises(InputError, match="closed"):
            writer.append("b", tokens(6), rows(5))


def test_a_process_that_is_stopped_or_killed_keeps_its_last_stats_and_a_flush_is_an_error(run):
    writer = WriterProcess(run, batch_age=3600)
    writer.append("a", tokens(6), rows(5))
    before = writer.stats
    for number in (signal.SIGSTOP, signal.SIGKILL):
        os.kill(writer.pid, number)
        assert writer.stats == before
    with pytest.raises(StorageError, match="what it had not committed or spooled is lost"):
        writer.flush()


def test_a_fork_may_append_and_neither_closes_the_writer_nor_holds_up_its_close(run):
    def worker():
        with writer:
            writer.append("forked", tokens(6), rows(5))
        time.sleep(100)

    writer, process = WriterProcess(run), FORK.Process(target=worker, daemon=True)
    process.start()
    eventually(run.request_ids)
    writer.append("own", tokens(6), rows(5))
    writer.close()
    eventually(lambda: has_ended(writer.pid))
    assert (process.is_alive(), run.request_ids()) == (True, ["forked", "own"])
    process.kill()


def test_bad_options_and_a_lake_in_memory_are_refused(run):
    with pytest.raises(InputError, match="batch_bytes must be at least 1"):
        WriterProcess(run, batch_bytes=0)
    with pytest.raises(InputError, match="memory://"):
        WriterProcess(routelake.Lake("memory://writer-process").create_run("run", SHAPE))
