"""A batch that comes out of a spool undoes neither a delete nor a correction."""

import shutil

import numpy as np
import pytest

import routelake
from routelake.lake.write import batch_queue
from tests.lake.common import SHAPE, failing, files_in, left_in_a_spool, outage, put, rows, tokens

FAILURES = {"at once": lambda method, key: True, "at the commit": lambda method, key: method == "put_if_absent"}
DELETES = [{"steps": range(7, 10**30)}, {"prefix": "late-"}, {"request_ids": ["late-begun", "late-unseen"]}]


def job(writer):
    writer.append("late-begun", tokens(9), rows(4), start=4)
    writer.append("late-unseen", tokens(6), rows(5), step=8)
    writer.append("early", tokens(6), rows(5), step=6)
    for request_id in ("late-begun", "late-unseen", "early"):
        writer.annotate(request_id, reward=1)


@pytest.mark.parametrize("fails", FAILURES.values(), ids=FAILURES)
@pytest.mark.parametrize("conditions", DELETES, ids=lambda conditions: next(iter(conditions)))
def test_deleted_requests_stay_deleted_and_the_rest_of_the_batch_arrives(lake, run, tmp_path, fails, conditions):
    put(run, "late-begun", 5, step=7, final=False)
    spool = left_in_a_spool(lake.url, tmp_path, job, fails)
    assert run.delete(**conditions) == 1
    rewritten = put(run, "late-unseen", seed=3, step=8)
    if "prefix" in conditions:
        run.compact()
        lake.gc(grace=0)
    run.writer(spool_folder=spool).close()
    assert (run.request_ids(), run.verify().ok, files_in(spool)) == (["early", "late-unseen"], True, [])
    assert [routing.annotations for routing in run.get_many(run.request_ids())] == [{"reward": 1}, {}]
    np.testing.assert_array_equal(run.get("late-unseen").experts[:5], rewritten)


def test_what_is_appended_after_a_delete_arrives_from_the_spool(lake, run, tmp_path):
    run.delete(prefix="late-")
    run.writer(spool_folder=left_in_a_spool(lake.url, tmp_path, job)).close()
    assert run.request_ids() == ["early", "late-begun", "late-unseen"]


def test_a_live_writers_spool_does_not_undo_a_delete_either(lake, run, caplog):
    with run.writer() as writer:
        with outage(lake):
            writer.append("doomed", tokens(6), rows(5))
            with pytest.raises(routelake.StorageError):
                writer.flush()
            routelake.Lake(lake.url).run("run").delete(["doomed"])
        writer.flush()
        writer.append("next", tokens(6), rows(5))
    assert (run.request_ids(), run.verify().ok) == (["next"], True)
    assert "such as 'doomed', have been deleted since" in caplog.text


@pytest.mark.parametrize("fails", FAILURES.values(), ids=FAILURES)
def test_an_old_spool_corrects_earlier_values_but_not_later_ones(lake, run, tmp_path, fails):
    put(run, "a")
    with run.writer() as writer:
        writer.annotate("a", reward=0, length=0)
        writer.flush()
        spool = left_in_a_spool(lake.url, tmp_path, lambda dying: dying.annotate("a", reward=1, length=1), fails)
        writer.annotate("a", reward=2)
    run.writer(spool_folder=spool).close()
    assert run.get("a").annotations == {"reward": 2, "length": 1}


def test_nor_does_a_spool_that_a_running_writer_takes_over(lake, run, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_queue, "ADOPT_SECONDS", 0)
    put(run, "a")
    with run.writer(spool_folder=tmp_path / "spool") as writer:
        left = left_in_a_spool(lake.url, tmp_path / "other", lambda dying: dying.annotate("a", reward=1, length=1))
        shutil.move(left, tmp_path / "spool")
        for values in ({"reward": 2}, {"other": 0}, {"other": 0}):
            writer.annotate("a", **values)
            writer.flush()
    assert run.get("a").annotations == {"reward": 2, "length": 1, "other": 0}


@pytest.mark.parametrize("fails", FAILURES.values(), ids=FAILURES)
@pytest.mark.parametrize("last_turn", ["spooled", "committed"])
def test_a_spooled_request_has_the_step_of_its_last_segment(lake, run, tmp_path, fails, last_turn):
    def turns(writer):
        writer.append("old", tokens(6), rows(5), step=1)
        writer.append("agent", tokens(5), rows(4), step=1, final=False)
        if last_turn == "spooled":
            writer.append("agent", tokens(9), rows(4), start=4, step=2)

    spool = left_in_a_spool(lake.url, tmp_path, turns, fails)
    if last_turn == "committed":
        put(run, "agent", 9, start=4, step=2)
    run.delete(steps=range(2))
    run.writer(spool_folder=spool).close()
    assert (run.request_ids(), run.get("agent").valid.sum()) == (["agent"], 8)


def end_the_batch(writer):
    with pytest.raises(routelake.StorageError):
        writer.flush()


@pytest.mark.parametrize("fails", FAILURES.values(), ids=FAILURES)
@pytest.mark.parametrize(("deleted_step", "left"), [(1, {"agent": 8}), (2, {})])
def test_that_last_segment_may_be_in_a_later_batch(lake, run, tmp_path, fails, deleted_step, left):
    def turns(writer):
        writer.append("agent", tokens(5), rows(4), step=1, final=False)
        end_the_batch(writer)
        writer.append("agent", tokens(9), rows(4), start=4, step=2)

    spool = left_in_a_spool(lake.url, tmp_path, turns, fails)
    run.delete(steps=range(deleted_step, deleted_step + 1))
    run.writer(spool_folder=spool).close()
    assert {routing.request_id: routing.valid.sum() for routing in run.get_many(run.request_ids())} == left


@pytest.mark.parametrize("fails", FAILURES.values(), ids=FAILURES)
def test_an_annotation_is_deleted_with_routing_that_is_in_a_later_batch(lake, run, tmp_path, fails):
    def rewards_first(writer):
        writer.annotate("doomed", reward=1)
        writer.annotate("kept", reward=1)
        end_the_batch(writer)
        writer.append("doomed", tokens(6), rows(5), step=1)
        writer.append("kept", tokens(6), rows(5), step=2)

    spool = left_in_a_spool(lake.url, tmp_path, rewards_first, fails)
    run.delete(steps=range(2))
    run.writer(spool_folder=spool).close()
    put(run, "doomed", step=1)
    assert [routing.annotations for routing in run.get_many(["doomed", "kept"])] == [{}, {"reward": 1}]


def test_a_commit_that_landed_and_was_collected_is_not_sent_again_after_a_delete(lake, run, tmp_path):
    spool = left_in_a_spool(lake.url, tmp_path, job, FAILURES["at the commit"])
    run.writer(spool_folder=shutil.copytree(spool, tmp_path / "copy")).close()  # as if only the reply was lost
    run.delete(prefix="late-")
    put(run, "new", step=9)
    run.compact(keep_steps=1)
    lake.gc(grace=0)
    run.writer(spool_folder=spool).close()
    assert (run.request_ids(), run.verify().ok, files_in(spool)) == (["new"], True, [])


@pytest.mark.parametrize("doomed", [["a"], ["a", "b"]])
def test_a_put_that_timed_out_and_lands_late_spoils_no_batch_that_a_delete_changed(lake, doomed):
    def error_for(method, key, *data):
        if method != "put":
            return None
        under_way.append((key, *data))
        return routelake.StorageError("timed out")

    run, under_way = lake.create_run("one bucket", SHAPE, buckets=1), []
    put(run, "first")
    with run.writer() as writer:
        with failing(lake, error_for):
            for request_id in "ab":
                writer.append(request_id, tokens(6), rows(5))
            with pytest.raises(routelake.StorageError):
                writer.flush()
            routelake.Lake(lake.url).run(run.name).delete(doomed)
        writer.flush()
        writer.append("c", tokens(7), rows(6))
    for key, data in under_way:
        lake._store.put(key, data)
    assert (run.request_ids(), run.verify().problems) == (sorted({"b", "c", "first"}.difference(doomed)), ())
