"""One listing shows every commit, wherever a writer was killed."""

import shutil
import threading

import pytest

from routelake import Lake, StorageError
from routelake.lake.catalog.commit_log import Catalog
from routelake.lake.format import keys
from routelake.lake.format.commit import Kind
from routelake.lake.write.batch_encoding import Batch
from routelake.lake.write.committer import Committer
from tests.lake.common import SHAPE, calls_to, failing, files_in, put, rows, tokens
from tests.lake.version_1 import FOLDER


class Killed(BaseException):
    pass


@pytest.fixture
def run(lake):
    return lake.create_run("run", SHAPE, buckets=1)


def committer_of(run):
    return Committer(run._store, run._manifest)


def prepare(committer):
    return committer.prepare(Batch(entries=[{"kind": Kind.ANNOTATION, "request_id": "a", "annotations": [("x", 1)]}]))


def commit(committer):
    assert committer.confirm(prepare(committer))


def look(lake, run):
    """The calls of one look, and how many commits it knows of."""
    with calls_to(lake) as calls:
        commits = run._snapshot().state.commits
    return [method for method, *_ in calls], len(commits)


def markers(lake):
    return [place[1] for place in map(keys.parse_marker, lake._store.list_names("commits/run=run/")) if place]


def test_a_look_is_one_listing_and_a_get_for_each_new_commit(lake, run):
    committers = [committer_of(run) for _ in range(20)]
    for committer in committers * 2:
        commit(committer)
    assert look(lake, run) == (["list_names", *["get"] * 40], 40)
    assert look(lake, run) == (["list_names"], 40)
    commit(committers[7])
    assert look(lake, run) == (["list_names", "get"], 41)
    assert sorted(markers(lake)) == [1] * 19 + [2]


@pytest.mark.parametrize("calls", range(8))
def test_readers_see_every_commit_that_is_there_wherever_its_writer_was_killed(lake, run, calls):
    commit(committer := committer_of(run))
    run.request_ids()
    countdown = iter(range(calls))
    try:
        with failing(lake, lambda *_: next(countdown, None) is None and Killed()):
            commit(committer)
            commit(committer)
    except Killed:
        pass
    assert look(lake, run)[1] == look(lake, lake.run("run"))[1] == len(files_in(lake.url, "commits"))


def test_no_commit_is_put_without_its_marker(lake, run):
    with run.writer() as writer:
        writer.append("a", tokens(6), rows(5))
        with failing(lake, lambda _, key, *__: "-at-" in key and StorageError("refused")), pytest.raises(StorageError):
            writer.flush()
        assert files_in(lake.url, "commits") == []
    assert run.request_ids() == ["a"]


def test_gc_ends_the_extra_calls_for_a_writer_that_died_after_its_marker(lake, run):
    commit(committer := committer_of(run))
    prepared = prepare(committer)
    assert look(lake, run) == (["list_names", "get", "list_names"], 1)  # and a get that failed
    lake.gc(grace=0)
    assert [look(lake, run), look(lake, run)] == [(["list_names", "get"], 2), (["list_names"], 2)]
    assert not committer.confirm(prepared)


def test_a_writer_that_may_not_delete_leaves_few_markers(lake, run):
    committer = committer_of(run)
    for number in range(1, 10):
        with failing(lake, lambda method, *_: method == "delete" and StorageError("denied")):
            commit(committer)
        assert look(lake, run)[1] == number
    assert markers(lake) == [0, 1, 2, 3, keys.ANY_SEQUENCE]


def test_a_copy_that_lacks_the_empty_files_is_whole(lake, run):
    for request_id in "ab":
        put(run, request_id)
    lake._store.delete([item.key for item in lake._store.list_objects("") if not item.size])
    assert (markers(lake), lake.run("run").request_ids()) == ([], ["a", "b"])


def test_in_version_1_a_look_lists_only_the_writers_that_are_still_open(tmp_path):
    lake = Lake(shutil.copytree(FOLDER, tmp_path / "lake"))
    commit(committer_of(run := lake.run("wide")))
    run.request_ids()
    assert look(lake, run) == (["list_names", "list_keys", "list_names"], 3)


def test_a_first_look_reads_the_checkpoint_beside_its_listing_and_still_sees_what_came_after_the_opening(lake, run):
    put(run, "a")
    run.compact()
    opened, outdated = lake.run("run"), lake.run("run")
    both_are_waiting = threading.Barrier(2, timeout=60)
    with failing(lake, lambda *_: both_are_waiting.wait() is None):
        assert opened._snapshot().state.checkpoint_number == 1
    put(run, "b")
    run.compact()
    lake.gc(grace=0)
    assert outdated.request_ids() == ["a", "b"]


def test_a_catalog_with_a_limit_holds_each_writers_first_commits(lake, run, monkeypatch):
    monkeypatch.setattr("routelake.lake.catalog.commit_log._COMMITS_AT_ONCE", 1)
    for committer in [committer_of(run), committer_of(run)] * 3:
        commit(committer)
    catalog = Catalog(lake._store, run._manifest, limit=3)
    state = catalog.refresh()
    assert ([item.sequence for item in state.commits], state.partial) == ([0, 0, 1], True)
    assert catalog.refresh() is state
