import asyncio
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest

import routelake
from routelake import FormatError, InputError, StorageError
from routelake.lake.write import batch_queue, exit_flush, spool
from tests.lake.common import SHAPE, files_in, flip, put, rows, tokens


class Gate:
    """A store's puts, which a test can hold back or refuse."""

    def __init__(self, store):
        self.open, self.refuses, self._put = threading.Event(), False, store.put
        self.open.set()
        store.put = self

    def __call__(self, key, data):
        self.open.wait()
        if self.refuses:
            raise StorageError("the store is down")
        self._put(key, data)


@pytest.fixture
def run(lake):
    return lake.create_run("run", SHAPE, buckets=2)


def test_many_requests_share_a_few_files(run, tmp_path):
    with run.writer() as writer:
        for number in range(200):
            writer.append(str(number), tokens(6), rows(5))
        assert run.request_ids() == []
    assert [len(files_in(tmp_path / "lake", area)) for area in ("tokens", "expert_load", "commits")] == [2, 1, 1]


@pytest.mark.parametrize("limit", [{"batch_bytes": 1000, "batch_age": float("inf")}, {"batch_age": 0.01}])
def test_a_batch_is_committed_in_the_background_once_it_is_large_or_old(run, limit):
    with run.writer(**limit) as writer:
        writer.append("a", tokens(6), rows(5))
        assert run.get("a", timeout=60).complete


def test_threads_share_a_writer_and_each_flush_covers_its_own_appends(run):
    def work(number):
        writer.append(str(number), tokens(6), rows(5, seed=number))
        writer.flush()
        return run.get(str(number)).experts[:5]

    with run.writer() as writer, ThreadPoolExecutor(8) as pool:
        for number, experts in enumerate(pool.map(work, range(24))):
            np.testing.assert_array_equal(experts, rows(5, seed=number))


def test_flush_can_be_awaited_without_stalling_the_loop(run):
    gate = Gate(run._store)

    async def main():
        flushing = asyncio.create_task(writer.aflush())
        await asyncio.sleep(0.05)
        assert not flushing.done()
        gate.open.set()
        await flushing

    gate.open.clear()
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        asyncio.run(main())
        assert run.request_ids() == ["a"]


def test_leaving_the_block_on_an_error_still_commits_and_a_closed_writer_refuses(run):
    with pytest.raises(ZeroDivisionError), run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        raise ZeroDivisionError
    assert run.request_ids() == ["a"]
    with pytest.raises(InputError, match="closed"):
        writer.append("b", tokens(6), rows(5))


@pytest.mark.parametrize("when_full", ["wait", "drop"])
def test_an_append_that_races_with_close_is_stored_counted_or_refused(run, when_full):
    def work(thread):
        count = 0
        with suppress(InputError):
            while True:
                writer.append(f"{thread}-{count}", tokens(6), rows(5))
                count += 1
        return count

    writer = run.writer(max_bytes=20_000, spool_bytes=0, when_full=when_full)
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(work, range(3))
        writer.append("first", tokens(6), rows(5))
        writer.flush()
        writer.close()
    assert 1 + sum(counts) == len(run.request_ids()) + writer.stats.dropped_segments


def test_a_close_that_runs_out_of_time_leaves_all_in_the_spool_and_can_be_called_again(run):
    gate = Gate(run._store)
    gate.open.clear()
    writer = run.writer()
    writer.append("a", tokens(6), rows(5))
    with pytest.raises(StorageError, match="the store is slow; the data is in the spool"):
        writer.close(timeout=0)
    assert (writer.stats.memory_bytes, writer.stats.spool_bytes > 0) == (0, True)
    gate.open.set()
    writer.close()
    assert len(run.segments("a")) == 1


def test_a_slow_store_sends_batches_to_the_spool_and_append_goes_on(run, spool_folder, monkeypatch):
    monkeypatch.setattr(batch_queue, "SLOW_SECONDS", 0.0)
    gate = Gate(run._store)
    gate.open.clear()
    with run.writer(max_bytes=10_000) as writer:
        for number in range(20):
            writer.append(str(number), tokens(101), rows(100, seed=number), step=number, labels={"n": number})
            writer.annotate(str(number), reward=number)
            assert writer.stats.memory_bytes <= 20_000
        assert writer.stats.spool_bytes > 0
        gate.open.set()
    for number, routing in enumerate(run.get_many(map(str, range(20)))):
        np.testing.assert_array_equal(routing.experts[:100], rows(100, seed=number))
        assert (routing.step, routing.labels, routing.annotations) == (number, {"n": str(number)}, {"reward": number})
    assert (files_in(spool_folder), writer.stats.spool_bytes, writer.stats.queued_batches) == ([], 0, 0)
    assert all(cursor.sealed for cursor in run._snapshot().state.cursors.values())


def test_with_the_spool_full_append_waits_and_loses_nothing(run):
    gate = Gate(run._store)
    gate.refuses = True
    with run.writer(max_bytes=1, spool_bytes=0) as writer, ThreadPoolExecutor(1) as pool:
        writer.append("a", tokens(6), rows(5))
        second = pool.submit(writer.append, "b", tokens(6), rows(5))
        with pytest.raises(StorageError, match=r"the store is down; .* only in memory"):
            writer.flush()
        assert not second.done()
        gate.refuses = False
        writer.flush()
        second.result()
    assert run.request_ids() == ["a", "b"]
    assert writer.stats.retries >= 1


def test_or_it_drops_the_routing_counts_it_and_commits_it_as_missing(run, caplog):
    gate = Gate(run._store)
    gate.refuses = True
    with run.writer(max_bytes=7000, spool_bytes=0, when_full="drop") as writer:
        for request_id in "abcd":
            writer.append(request_id, tokens(101), rows(100))
        assert (writer.stats.dropped_rows, writer.stats.dropped_segments) == (300, 1)
        gate.refuses = False
    assert [routing.valid.sum() for routing in run.get_many(run.request_ids())] == [100, 0, 0]
    assert run.get("b").complete
    assert "routing is dropped" in caplog.text


def test_a_full_disk_under_the_spool_is_reported_and_the_data_waits_in_memory(run, monkeypatch):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("routelake.lake.write.spool.write_file", no_space)
    gate = Gate(run._store)
    gate.refuses = True
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        with pytest.raises(StorageError, match=r"only in memory, not in the spool \(No space left on device\)"):
            writer.flush()
        gate.refuses = False
    assert run.request_ids() == ["a"]


def test_a_full_disk_under_the_lake_leaves_no_part_of_a_file(run, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    with run.writer(spool_bytes=0) as writer, monkeypatch.context() as patch:
        patch.setattr("os.fsync", no_space)
        writer.append("a", tokens(6), rows(5))
        with pytest.raises(StorageError, match="No space left on device"):
            writer.flush()
        assert files_in(tmp_path / "lake", "tokens") == []
    assert run.get("a").complete


def test_a_damaged_spool_file_is_reported_and_set_aside_and_the_rest_is_sent(run, spool_folder):
    gate = Gate(run._store)
    gate.refuses = True
    writer = run.writer()
    for request_id in "ab":
        writer.append(request_id, tokens(101), rows(100))
        with pytest.raises(StorageError, match="in the spool"):
            writer.flush()
    second = sorted(spool_folder.rglob("*.batch"))[1]
    flip(second, -1)
    gate.refuses = False
    with pytest.raises(FormatError, match=f"a batch is lost: {second}"):
        writer.flush()
    writer.close()
    assert (run.request_ids(), [path.suffix for path in files_in(spool_folder)]) == (["a"], [".damaged"])


def test_a_live_writers_spool_is_left_alone(run):
    gate = Gate(run._store)
    gate.refuses = True
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        with pytest.raises(StorageError):
            writer.flush()
        with run.writer() as other:
            assert other.stats.queued_batches == 0
        gate.refuses = False
    assert len(run.segments("a")) == 1


def test_a_writer_whose_run_is_deleted_says_so(run, tmp_path):
    writer = run.writer()
    writer.append("a", tokens(6), rows(5))
    routelake.Lake(tmp_path / "lake").delete_run("run")
    with pytest.raises(StorageError, match="run 'run' is no longer in"):
        writer.flush()
    with pytest.raises(routelake.NotFoundError):
        writer.append("b", tokens(6), rows(5))
    exit_flush.forget(writer._queue)


def test_a_spool_that_breaks_in_any_way_fails_the_flush_and_does_not_hang_it(run, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(spool.Spool, "write", no_memory)
    gate = Gate(run._store)
    gate.refuses = True
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        with pytest.raises(StorageError, match=r"only in memory, not in the spool \(MemoryError"):
            writer.flush(timeout=5)
        gate.refuses = False
    assert run.request_ids() == ["a"]


@pytest.mark.parametrize(("method", "code"), [("unlink", errno.EROFS), ("read_bytes", errno.EMFILE)])
def test_a_spooled_batch_is_sent_once_though_its_disk_turns_read_only_or_files_run_out(run, monkeypatch, method, code):
    def refuse(path, *arguments, **options):
        if path.suffix == ".batch":
            raise OSError(code, os.strerror(code))
        return original(path, *arguments, **options)

    gate, original = Gate(run._store), getattr(Path, method)
    gate.refuses = True
    writer = run.writer()
    writer.append("a", tokens(6), rows(5))
    with pytest.raises(StorageError, match="in the spool"):
        writer.flush()
    gate.refuses = False
    with monkeypatch.context() as patch:
        patch.setattr(Path, method, refuse)
        with pytest.raises(StorageError, match="Too many open files") if code == errno.EMFILE else nullcontext():
            writer.flush(timeout=10)
    writer.close()
    run.writer().close()
    assert len(run.segments("a")) == 1


def test_a_user_without_a_home_folder_can_write(run, monkeypatch):
    monkeypatch.setattr("os.path.expanduser", str)  # as for a container's user who is not in /etc/passwd
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    put(run, "a")
    monkeypatch.delenv("ROUTELAKE_SPOOL")
    put(run, "b")
    assert run.request_ids() == ["a", "b"]


def test_a_batch_is_at_most_an_eighth_of_the_memory_so_that_its_files_fit_beside_it(run, tmp_path):
    with run.writer(max_bytes=8 << 20, batch_age=3600) as writer:
        for number in range(3):
            writer.append(str(number), tokens(30_001), rows(30_000))  # 1.2 MiB
        assert run.get("2", timeout=60).complete
        assert len(files_in(tmp_path / "lake", "expert_load")) == 3


def test_asking_for_a_request_flushes_only_if_the_writer_holds_it(run):
    with run.writer(batch_age=3600) as writer:
        writer.append("a", tokens(6), rows(5))
        writer._flush_if_holding(["b"])
        assert run.request_ids() == []
        writer._flush_if_holding(["b", "a"])
        assert run.request_ids() == ["a"]
