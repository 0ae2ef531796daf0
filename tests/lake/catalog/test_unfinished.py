"""A file that shows before its bytes, as on HDFS, neither breaks a run nor hides damage."""

import shutil
import threading

import numpy as np
import pytest

import routelake
from routelake import FormatError, Lake, NotFoundError
from routelake.lake.catalog import manifests
from tests.lake.common import SHAPE, age, failing, files_in, put, rows, tokens, watched

PARTS = {
    "empty": lambda data: b"",
    "magic": lambda data: data[:4],
    "half": lambda data: data[: len(data) // 2],
    "all but a byte": lambda data: data[:-1],
    "zeros at the end": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}
each_part = pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)


class Killed(BaseException):
    pass


@pytest.fixture
def run(lake):
    run = lake.create_run("run", SHAPE, buckets=1)
    put(run, "a", seed=1)
    put(run, "b", seed=2)
    return run


def half_put(url, work, part=PARTS["half"]):
    """Do the work until its first conditional put, of which only a part arrives. Returns what finishes that put."""
    lake, calls = Lake(url), []
    put_plainly = lake._store.put

    def error_for(method, key, *data):
        if method != "put_if_absent":
            return None
        calls.append((key, *data))
        put_plainly(key, part(*data))
        return Killed()

    with failing(lake, error_for), pytest.raises(Killed):
        work(lake)
    return lambda: put_plainly(*calls[0])


def assert_whole(url, request_ids, cut_commits=0):
    run = Lake(url).run("run")
    assert run.request_ids() == request_ids
    assert ["is cut short" in problem.message for problem in run.verify().problems] == [True] * cut_commits
    np.testing.assert_array_equal(run.get("b").experts[:5], rows(5, seed=2))


@each_part
def test_an_unfinished_commit_counts_once_it_is_whole_whatever_upkeep_did_meanwhile(lake, run, part, caplog):
    finish = half_put(lake.url, lambda lake: lake.run("run").delete(["a"]), part)
    put(run, "c")
    run.compact()
    lake.gc(grace=0)
    assert_whole(lake.url, ["a", "b", "c"], cut_commits=part is not PARTS["empty"])
    assert "still putting it, or died" in caplog.text
    finish()
    assert run.request_ids() == ["b", "c"]


def cut_in_a_copy(lake, run, part):
    """The last commit of a writer that left no receipt, as the first release's do. Returns its path and its bytes."""
    with run.writer() as writer:
        writer.append("c", tokens(6), rows(5))
        writer.flush()
        writer.append("d", tokens(6), rows(5, seed=4))
    shutil.rmtree(f"{lake.url}/bookkeeping")
    path = files_in(lake.url, "commits")[-1]
    good = path.read_bytes()
    path.write_bytes(part(good))
    return path, good


@pytest.mark.parametrize("part", list(PARTS)[1:])
def test_verify_names_a_cut_commit_and_upkeep_keeps_all_for_the_day_it_is_restored(lake, run, part):
    path, good = cut_in_a_copy(lake, run, PARTS[part])
    for _ in range(2):
        age(lake.url, 4000)
        assert not [key for key in lake.gc(dry_run=True).files if f"{path.parent.name}-{path.name}" in key]
        lake.gc()
        assert path.read_bytes() == PARTS[part](good)
        lake.run("run").compact()
        assert [str(path) in problem.message for problem in run.verify().problems] == [True]
    path.write_bytes(good)
    assert_whole(lake.url, ["a", "b", "c", "d"])
    np.testing.assert_array_equal(lake.run("run").get("d").experts[:5], rows(5, seed=4))


def test_verify_names_an_empty_commit_until_gc_has_removed_the_files_behind_it(lake, run):
    path, _ = cut_in_a_copy(lake, run, PARTS["empty"])
    assert_whole(lake.url, ["a", "b", "c"], cut_commits=1)
    age(lake.url, 4000)
    assert [f"{path.parent.name}-{path.name}" in key for key in lake.gc().files] == [True, True]
    assert_whole(lake.url, ["a", "b", "c"])


def test_gc_puts_a_fence_in_place_of_an_empty_commit_after_an_hour(lake, run):
    half_put(lake.url, lambda lake: lake.run("run").delete(["a"]), PARTS["empty"])
    age(lake.url, 4000)
    lake.gc()
    assert [cursor.fenced for _, cursor in sorted(run._snapshot().state.cursors.items())] == [False, False, True]
    assert_whole(lake.url, ["a", "b"])


def test_a_writer_whose_put_left_part_of_a_commit_stores_the_batch_once(lake, run):
    def error_for(method, key, *data):
        if method == "put_if_absent" and not broken:
            broken.append(Lake(lake.url)._store.put(key, data[0][:100]))
            return routelake.StorageError("the connection broke")
        return None

    broken = []
    with failing(lake, error_for), run.writer() as writer:
        writer.append("c", tokens(6), rows(5))
        with pytest.raises(routelake.StorageError):
            writer.flush()
    assert len(run.segments("c")) == 1
    assert_whole(lake.url, ["a", "b", "c"], cut_commits=1)


def test_on_s3_only_an_empty_commit_is_unfinished(s3_url):
    run = Lake(s3_url).create_run("run", SHAPE)
    half_put(s3_url, lambda lake: lake.run("run").finish(), PARTS["empty"])
    assert not run.finished
    half_put(s3_url, lambda lake: lake.run("run").finish())
    with pytest.raises(FormatError, match="is damaged"):
        run.request_ids()


@each_part
@pytest.mark.parametrize("earlier", [0, 1])
def test_an_unfinished_head_is_passed_over_and_then_collected(lake, run, part, earlier):
    if earlier:
        run.compact()
        lake.gc(grace=0)
    put(run, "c")
    half_put(lake.url, lambda lake: lake.run("run").compact(), part)
    lake.gc(grace=0)
    assert_whole(lake.url, ["a", "b", "c"])
    run.compact()
    lake.gc(grace=0)
    assert_whole(lake.url, ["a", "b", "c"])
    assert [len(files_in(lake.url, area)) for area in ("tokens", "checkpoints", "bookkeeping")] == [1, 1, 1]  # a ledger


def test_gc_does_not_rely_on_a_head_that_is_finished_while_a_compaction_passes_over_it(lake):
    run = lake.create_run("run", SHAPE, partitioning="request")
    put(run, "a", step=0)
    put(run, "b", seed=2, step=1)
    finish = half_put(lake.url, lambda lake: lake.run("run").compact(keep_steps=1))

    def meanwhile(method, key, _):
        if method == "put" and key.startswith("checkpoints/"):
            finish()
            Lake(lake.url).gc(grace=0)

    with watched(lake, meanwhile):
        run.compact()
    assert_whole(lake.url, ["a", "b"])


@pytest.mark.parametrize("compactions", [1, 2])
def test_a_head_that_is_cut_short_after_gc_relied_on_it_is_damage(lake, compactions):
    run = lake.create_run("run", SHAPE, partitioning="request")
    for number in range(compactions):
        put(run, f"a{number}")
        put(run, f"b{number}")
        run.compact()
    lake.gc(grace=0)
    [head] = (path for path in files_in(lake.url, "commits") if "checkpoint" in path.name)
    head.write_bytes(head.read_bytes()[:100])
    with pytest.raises(FormatError, match=f"{head.name} is damaged"):
        lake.run("run").request_ids()


@each_part
def test_a_run_whose_creator_died_is_not_there_and_can_be_created(lake, part, monkeypatch):
    monkeypatch.setattr(manifests, "_CREATOR_SECONDS", 0)
    put(lake.create_run("run", SHAPE), "of a deleted namesake")
    lake.delete_run("run")
    half_put(lake.url, lambda lake: lake.create_run("run", SHAPE), part)
    assert (lake.runs(), lake.gc().files) == ([], ())
    with pytest.raises(NotFoundError):
        lake.run("run")
    put(lake.create_run("run", SHAPE), "b", seed=2)
    assert_whole(lake.url, ["b"])


def test_a_second_creator_waits_for_the_first(lake):
    finish = half_put(lake.url, lambda lake: lake.create_run("run", SHAPE, model="the first's"))
    threading.Timer(0.2, finish).start()
    assert lake.create_run("run", SHAPE).model == "the first's"


def test_the_manifest_of_a_run_with_commits_is_never_replaced(lake, run):
    [manifest] = files_in(lake.url, "runs")
    manifest.write_bytes(b"")
    with pytest.raises(FormatError, match=r"run\.json is damaged"):
        lake.create_run("run", SHAPE)
