"""A batch that comes out of a spool undoes neither a delete nor a correction."""

import numpy as np
import pytest

import routelake
from tests.lake.common import SHAPE, files_in, left_in_a_spool, outage, put, rows, tokens

FAILURES = {"at once": lambda method, key: True, "at the commit": lambda method, key: method == "put_if_absent"}
DELETES = [{"steps": range(7, 10**30)}, {"prefix": "late-"}, {"request_ids": ["late-begun", "late-unseen"]}]


@pytest.fixture
def lake(tmp_path):
    return routelake.Lake(tmp_path / "lake")


@pytest.fixture
def run(lake):
    return lake.create_run("run", SHAPE)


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
