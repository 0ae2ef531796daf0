"""Retention by steps, age and size, through restarts."""

import numpy as np
import pytest

import routelake
from routelake.lake.catalog.manifests import create_manifest
from routelake.lake.format.manifest import Manifest
from routelake.lake.upkeep import compaction_round
from tests.lake.common import SHAPE, calls_to, put, rows, tokens
from tests.lake.upkeep.common import ago, new_run, steps_of, stored, tend, write


def test_age_drops_what_is_older_with_or_without_a_step_and_keeps_its_load():
    lake, run = new_run()
    with ago(hours=49):
        write(run, [0, None], prefix="old")
    with ago(hours=47):
        write(run, [0, 1, None])
    tend(run)
    assert tend(run, keep_for="48h").compacted.expired_requests == 2
    assert run.request_ids() == ["s0-0", "s1-0", "sNone-0"]
    assert routelake.connect(lake).sql("SELECT sum(tokens) FROM expert_load").fetchall() == [(5 * rows(5).size,)]


@pytest.mark.parametrize("limit", [{"keep_steps": 1}, {"keep_for": "1h"}, {"keep_bytes": 1}])
def test_no_limit_takes_part_of_a_request_that_is_still_going(limit):
    _, run = new_run()
    with ago(hours=3):
        first = put(run, "agent", 5, step=0, final=False)
        put(run, "long", 5, step=0, final=False)
        write(run, [0])
    put(run, "long", 9, start=4, step=1)
    write(run, [1])
    tend(run, **limit)
    assert run.request_ids() == ["agent", "long", "s1-0"]
    second = put(run, "agent", 9, seed=1, start=4, step=1)
    np.testing.assert_array_equal(run.get("agent").experts[:8], np.concatenate([first, second]))
    assert run.get("long").complete


@pytest.mark.parametrize("upgraded", [False, True])
def test_an_open_request_in_a_checkpoint_of_version_1_stays(upgraded):
    lake, _ = new_run()
    create_manifest(lake._store, Manifest("old", SHAPE, format_version=1))
    put(run := lake.run("old"), "agent", step=0, final=False)
    write(run, range(3))
    tend(run)
    if upgraded:
        run.upgrade()
    tend(run, keep_steps=2)
    assert (run.request_ids(), run.verify().ok) == (["agent", "s1-0", "s2-0"], True)


@pytest.mark.parametrize("limit", [{"keep_for": "1h"}, {"keep_bytes": 1}])
def test_a_request_that_has_been_silent_for_a_day_beyond_the_limit_goes(limit):
    _, run = new_run()
    with ago(hours=30):
        put(run, "abandoned", step=0, final=False)
    with ago(hours=2):
        write(run, [1])
    write(run, [2])
    tend(run, **limit)
    assert run.request_ids() == ["s2-0"]


def test_steps_count_only_the_current_timeline_and_leave_the_abandoned_one():
    lake, run = new_run()
    write(run, range(8))
    tend(run)
    run.rewind(3)
    write(run, [3, 4], num_tokens=4)
    tend(run, keep_steps=3)
    assert (steps_of(run), steps_of(lake.run("run", attempt=0))) == ([2, 3, 4], [2, 3, 4, 5, 6, 7])
    write(run, [5, 6], num_tokens=4)
    tend(run, keep_steps=2)
    past = lake.run("run", attempt=0)
    assert (steps_of(run), steps_of(past), run.verify().ok) == ([5, 6], [3, 4, 5, 6, 7], True)
    np.testing.assert_array_equal(past.get("s3-0").experts[:5], rows(5, seed=300))


def test_a_rollout_that_a_rewind_cut_stays_whole_in_the_abandoned_attempt():
    lake, run = new_run()
    put(run, "agent", 5, step=0)
    put(run, "agent", 9, start=4, step=3)
    run.rewind(2)
    write(run, [2, 3])
    tend(run, keep_steps=1)
    assert lake.run("run", attempt=0).get("agent").valid.sum() == 8


@pytest.mark.parametrize("limit", [{"keep_for": "1h"}, {"keep_bytes": 1}])
def test_age_and_size_take_an_abandoned_attempt_with_its_rewards_and_not_its_namesakes(limit):
    lake, run = new_run()
    with ago(hours=2):
        write(run, [1, 2])
    with run.writer() as writer:
        writer.annotate("s1-0", reward=1)
    run.rewind(1)
    write(run, [1], num_tokens=4)
    tend(run, **limit)
    assert lake.run("run", attempt=0).request_ids() == []
    assert (len(run.get("s1-0").token_ids), run.get("s1-0").annotations, run.verify().ok) == (4, {}, True)


def test_a_job_that_goes_back_without_a_rewind_keeps_its_fresh_rollouts():
    _, run = new_run()
    write(run, range(6))
    write(run, [1], prefix="again")
    tend(run, keep_steps=2)
    assert run.request_ids() == ["again1-0", "s4-0", "s5-0"]
    write(run, [6])
    tend(run, keep_steps=2)
    assert steps_of(run) == [5, 6]


@pytest.mark.parametrize("stepless", [False, True])
def test_a_limit_of_size_on_one_large_file_keeps_the_newest_that_fit(stepless):
    lake, run = new_run()
    with run.writer() as writer:
        for number in range(20):
            writer.append(f"r{number:02}", tokens(4000), rows(3999, seed=number), step=None if stepless else number)
    tend(run)
    limit = sum(stored(lake).values()) // 2
    tend(run, keep_bytes=limit)
    left = run.request_ids()
    assert left == [f"r{number:02}" for number in range(20 - len(left), 20)]
    assert 0.7 * limit < sum(stored(lake, "tokens").values()) < limit
    assert run.verify().ok


def test_the_load_of_dropped_steps_cannot_fill_a_limit_of_size():
    lake, run = new_run()
    for step in range(16):
        write(run, [step], num_tokens=50)
        tend(run, keep_bytes="16KB")
    assert sum(stored(lake, "expert_load").values()) < 11_000  # half of the limit, and the newest step's
    load = routelake.connect(lake).sql("SELECT DISTINCT step FROM expert_load ORDER BY step").fetchall()
    assert 1 < len(load) < 16
    assert (load[-1], run.verify().ok) == ((15,), True)


def test_a_round_takes_a_bounded_share_of_a_backlog_of_small_and_large_commits(monkeypatch):
    monkeypatch.setattr(compaction_round, "ENTRIES_IN_MEMORY", 10)
    _, run = new_run()
    with run.writer() as writer:
        for step, each in enumerate([1, 9, 9, 9, 9]):
            for number in range(each):
                writer.append(f"{step}-{number}", tokens(2), rows(1))
            writer.flush()
    with calls_to(run) as calls:
        tend(run)
    assert len([key for method, key, _ in calls if method == "put_if_absent" and "checkpoint" in key]) >= 3


def test_more_than_fits_in_memory_is_dropped_in_rounds(monkeypatch):
    monkeypatch.setattr(compaction_round, "ENTRIES_IN_MEMORY", 10)
    monkeypatch.setattr("routelake.lake.format.checkpoint.ENTRIES_AT_ONCE", 8)
    _, run = new_run()
    write(run, range(8), each=6)
    report = tend(run, keep_steps=2).compacted
    assert (report.commits, report.expired_requests, steps_of(run)) == (9, 36, [6, 7])
    assert run._snapshot().state.checkpoint_number > 5
    assert run.verify().ok
