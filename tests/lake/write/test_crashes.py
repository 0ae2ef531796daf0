import multiprocessing
import signal
import subprocess
import sys

import numpy as np
import pytest

import routelake
from tests.lake.common import SHAPE, files_in, rows
from tests.lake.write import dying_writer


@pytest.fixture
def lake(tmp_path):
    lake = routelake.Lake(tmp_path / "lake")
    lake.create_run("run", SHAPE, partitioning="request")
    return lake


def die(lake, how):
    return subprocess.run(
        [sys.executable, "-m", dying_writer.__name__, lake.url, how], capture_output=True, timeout=100
    )


def assert_holds_once_each(run, count):
    assert run.request_ids() == sorted(map(str, range(count)))
    for number in range(count):
        [segment] = run.segments(str(number))
        np.testing.assert_array_equal(segment.experts[:5], rows(5, seed=number))
    assert run.verify().ok


@pytest.mark.parametrize("calls", range(6, 12))  # a whole round of a commit's calls, and the one before
def test_sigkill_at_any_point_leaves_whole_commits_and_all_that_was_acknowledged(lake, calls):
    ended = die(lake, str(calls))
    assert ended.returncode == -signal.SIGKILL
    run = lake.run("run")
    stored = len(run.request_ids())
    assert stored in (2 * len(ended.stdout), 2 * len(ended.stdout) + 2)
    lake.gc(grace=0)
    assert_holds_once_each(run, stored)
    assert list(map(str, files_in(lake.url, "tokens"))) == run.files()


@pytest.mark.parametrize(("how", "status"), [("exit", 0), ("sigterm", -signal.SIGTERM)])
def test_exit_and_sigterm_flush_and_keep_the_exit_status(lake, how, status):
    ended = die(lake, how)
    assert (ended.returncode, ended.stderr) == (status, b"")
    assert_holds_once_each(lake.run("run"), 2)


def test_an_append_that_returns_after_sigterm_is_stored_too(lake):
    ended = die(lake, "sigterm-while-appending")
    assert (ended.returncode, ended.stderr) == (-signal.SIGTERM, b"")
    assert set(lake.run("run").request_ids()) >= set(map(str, range(len(ended.stdout))))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_flushes_its_own_writer_and_may_not_use_its_parents(lake):
    def child():
        with pytest.raises(routelake.InputError, match="before a fork"):
            dying_writer.append(parents, 5)
        dying_writer.append(run.writer(batch_age=3600), 1)

    run = lake.run("run")
    with run.writer(batch_age=3600) as parents:
        dying_writer.append(parents, 0)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert (process.exitcode, run.request_ids()) == (0, ["1"])
    assert_holds_once_each(run, 2)


@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize(
    ("how", "count"),
    [("killed-with-the-store-down", 2), ("killed-after-a-lost-reply", 2), ("exit-with-the-store-down", 3)],
)
def test_the_next_writer_sends_what_a_dead_one_spooled_exactly_once(lake, spool_folder, how, count, collected):
    ended = die(lake, how)
    assert ("not all routing was committed" in ended.stderr.decode()) == how.startswith("exit")
    run = lake.run("run")
    if collected:
        run.compact()
        lake.gc(grace=0)
    run.writer().close()
    run.writer().close()
    assert_holds_once_each(run, count)
    assert files_in(spool_folder) == []


def test_no_thread_goes_on_retrying_into_the_interpreters_exit_which_it_could_abort(lake):
    ended = die(lake, "exit-with-the-store-down")
    assert (ended.returncode, ended.stdout) == (0, b"1 thread\n")
