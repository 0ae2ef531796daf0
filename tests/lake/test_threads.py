"""A fork, as a DataLoader makes, while another thread is in the middle of a read."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import routelake
from routelake.lake.read.live_rollups import LiveRollups
from routelake.lake.threads import cached_property
from tests.lake.common import SHAPE, put, watched


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("area", ["commits", "checkpoints", "tokens"])
def test_a_worker_reads_whatever_a_thread_was_waiting_for_at_the_fork(tmp_path, area):
    lake, parent = routelake.Lake(tmp_path), os.getpid()
    put(lake.create_run("run", SHAPE), "a")
    lake.run("run").compact()
    put(lake.run("run"), "b")
    run, snapshot = lake.run("run"), lake.run("run")._snapshot()
    waiting, forked = threading.Event(), threading.Event()

    def stall(method, key, _):
        if method == "get" and key.startswith(area) and os.getpid() == parent:
            waiting.set()
            forked.wait()

    def read():
        assert len(LiveRollups(snapshot).steps) == len(snapshot.get_many(snapshot.requests["request_id"].to_pylist()))
        assert [routing.request_id for routing in run.get_many(run.request_ids())] == ["a", "b"]

    with watched(lake, stall), ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        assert waiting.wait(30)
        worker = multiprocessing.get_context("fork").Process(target=read)
        worker.start()
        forked.set()
        worker.join(30)
        worker.kill()
        reading.result()
    assert worker.exitcode == 0


def test_a_fork_waits_for_arrow_to_import_pandas(tmp_path):
    put(routelake.Lake(tmp_path).create_run("run", SHAPE), "a")
    script = f"""
import os, signal, sys, threading, time
import routelake

class SlowPandas:
    def find_spec(self, name, *_):
        if name == "pandas" and not importing.is_set():
            importing.set()
            time.sleep(0.3)
            raise ImportError

run, importing = routelake.Lake({str(tmp_path)!r}).run("run"), threading.Event()
sys.meta_path.insert(0, SlowPandas())
threading.Thread(target=run.get, args=["a"]).start()
assert importing.wait(30)
if not os.fork():
    signal.alarm(30)
    os._exit(run.get("a").num_tokens)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 6


def test_threads_that_ask_for_a_cached_property_at_once_get_one_value():
    class Slow:
        @cached_property
        def value(self):
            threading.Event().wait(0.02)
            return object()

    slow = Slow()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: slow.value, range(4)))) == 1
