"""What `keep_steps` spares, and how it goes on after a rollup is lost."""

from datetime import timedelta

import numpy as np
import pytest

import routelake
from routelake.lake.upkeep import compact_rollups, retention
from tests.lake.common import SHAPE, files_in, flip, put, rows

SPOIL = {
    "lost": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": lambda path: flip(path, 60),
}


@pytest.fixture
def run(tmp_path):
    return routelake.Lake(tmp_path).create_run("run", SHAPE, buckets=1)


def put_steps(run, steps):
    for step in steps:
        put(run, f"s{step}", step=step)


def load_by_step(folder):
    return dict(routelake.connect(folder).sql("SELECT step, sum(tokens) FROM expert_load GROUP BY ALL").fetchall())


@pytest.mark.parametrize("early", ["start", "end"])
def test_a_request_that_is_still_going_keeps_all_its_rows(run, early):
    halves = [{"num_tokens": 5, "final": False}, {"num_tokens": 9, "start": 4, "seed": 1}]
    first, second = halves if early == "start" else halves[::-1]
    put(run, "agent", step=0, **first)
    put_steps(run, range(4))
    assert run.compact(keep_steps=2).expired_requests == 2
    put(run, "agent", step=0, **second)
    routing = run.get("agent")
    assert (routing.complete, routing.valid.sum()) == (True, 8)
    np.testing.assert_array_equal(routing.experts[:8], np.concatenate([rows(4), rows(4, seed=1)]))
    assert run.compact(keep_steps=2).expired_requests == 1


@pytest.mark.parametrize("end", ["silence", "finish"])
def test_an_abandoned_request_goes_in_the_end(run, end, monkeypatch):
    put(run, "abandoned", step=0, final=False)
    put_steps(run, [1])
    assert run.compact(keep_steps=1).expired_requests == 0
    if end == "finish":
        run.finish()
    else:
        monkeypatch.setattr(retention, "ABANDONED_AFTER", timedelta(0))
    run.compact(keep_steps=1)
    assert run.request_ids() == ["s1"]


@pytest.mark.parametrize("spoil", SPOIL.values(), ids=SPOIL)
@pytest.mark.parametrize("full", [False, True])
def test_compaction_counts_a_checkpoints_damaged_rollup_again(run, tmp_path, spoil, full, monkeypatch):
    if full:
        monkeypatch.setattr(compact_rollups, "ROLLUP_COUNTS", 1)
    put_steps(run, range(2))
    run.compact()
    routelake.Lake(tmp_path).gc(grace=0)
    spoil(files_in(tmp_path, "expert_load")[0])
    assert not run.verify().ok
    run.compact()
    assert (run.verify().ok, load_by_step(tmp_path)) == (True, dict.fromkeys(range(2), rows(5).size))


@pytest.mark.parametrize("spoil", SPOIL.values(), ids=SPOIL)
def test_a_lost_rollup_costs_the_counts_of_expired_steps_and_retention_goes_on(run, tmp_path, spoil, caplog):
    put_steps(run, range(3))
    run.compact(keep_steps=2)
    routelake.Lake(tmp_path).gc(grace=0)
    spoil(*files_in(tmp_path, "expert_load"))
    put_steps(run, [3])
    run.compact(keep_steps=2)
    assert "expert_load loses counts of steps that retention has dropped" in caplog.text
    assert (run.request_ids(), run.verify().ok) == (["s2", "s3"], True)
    assert load_by_step(tmp_path) == dict.fromkeys([1, 2, 3], rows(5).size)
