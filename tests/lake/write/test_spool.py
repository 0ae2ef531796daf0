"""What a dead writer left in the spool is sent once, whatever its successor meets."""

import errno
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from routelake import StorageError
from routelake.lake.write import batch_queue
from tests.lake.common import files_in, rows, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def die_with_a_spool(run, request_id, last_act=lambda: None):
    """Its commit lands, and the reply is lost."""

    def lose_reply(*arguments):
        put_if_absent(*arguments)
        raise StorageError("down")

    def job():
        writer = run.writer()
        run._store.put_if_absent = lose_reply
        for name in (request_id, f"{request_id}-next"):
            writer.append(name, tokens(6), rows(5))
            with suppress(StorageError):
                writer.flush()
        last_act()
        os._exit(0)

    put_if_absent, process = run._store.put_if_absent, multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()


def assert_sent_once(run, spool_folder):
    assert [len(run.segments(request_id)) for request_id in ("a", "a-next")] == [1, 1]
    assert files_in(spool_folder) == []


@pytest.mark.parametrize(
    ("method", "name", "code"),
    [
        ("iterdir", "*/*", errno.EMFILE),
        ("iterdir", "*", errno.EACCES),
        ("open", "*/*/lock", errno.EMFILE),
        ("stat", "*/*/*2.batch", errno.EIO),
        ("read_bytes", "*/*/*.batch", errno.EIO),
        ("read_bytes", "*/*/*.batch", errno.EACCES),
        ("read_bytes", "*/*/*.commit", errno.EMFILE),
    ],
)
def test_what_cannot_be_listed_or_read_for_a_while_stays(run, spool_folder, monkeypatch, caplog, method, name, code):
    def refuse(path, *arguments, **options):
        if path.match(f"{spool_folder}/{name}"):
            raise OSError(code, os.strerror(code))
        return original(path, *arguments, **options)

    die_with_a_spool(run, "a")
    original = getattr(Path, method)
    with monkeypatch.context() as patch:
        patch.setattr(Path, method, refuse)
        writer = run.writer()
        writer.append("b", tokens(6), rows(5))
        with suppress(StorageError):
            writer.flush()
    writer.close()
    run.writer().close()
    assert os.strerror(code) in caplog.text
    assert_sent_once(run, spool_folder)


def test_a_running_writer_sends_what_one_that_died_later_left(run, spool_folder, monkeypatch):
    monkeypatch.setattr(batch_queue, "ADOPT_SECONDS", 0)
    with run.writer() as writer:
        die_with_a_spool(run, "a")
        writer.append("b", tokens(6), rows(5))
        writer.flush()
        assert run.get("a-next", timeout=60).complete
    assert_sent_once(run, spool_folder)


def test_a_worker_that_outlives_the_writer_does_not_keep_its_spool_locked(run, spool_folder):
    def fork_a_worker():
        if not os.fork():
            os.write(tell, str(os.getpid()).encode())
            time.sleep(100)
            os._exit(0)

    hear, tell = os.pipe()
    die_with_a_spool(run, "a", fork_a_worker)
    worker = int(os.read(hear, 20))
    try:
        run.writer().close()
    finally:
        os.kill(worker, signal.SIGKILL)
    assert_sent_once(run, spool_folder)
