"""What a pass costs, what it leaves, and what it survives."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import routelake
from routelake import FormatError, StorageError
from routelake.lake.format import checkpoint
from routelake.lake.format.commit import Kind, of_kind
from routelake.lake.format.ledger import Ledger
from routelake.lake.internal import read_upkeep_status
from routelake.lake.upkeep import compact_parts, compact_rollups, passes
from tests.lake.common import SHAPE, calls_to, failing, outage, put, rows, tokens, watched
from tests.lake.upkeep.common import new_run, steps_of, stored, tend, write


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(checkpoint, "ENTRIES_AT_ONCE", 5)
    monkeypatch.setattr(compact_parts, "_RATIO", 2)
    monkeypatch.setattr(compact_parts, "_SMALLEST", 1)
    monkeypatch.setattr(compact_parts, "_LEAST_INDEXED", 1)
    monkeypatch.setattr(compact_rollups, "_GROWTH", 2)


def status_of(run):
    return read_upkeep_status(run._store, run._manifest)


def head_of(run):
    return run._snapshot().state.checkpoint.head


@pytest.mark.parametrize("seed", range(2))
def test_parts_and_ledgers_follow_any_history_and_leave_no_file_behind(small_parts, seed):
    (lake, run), draw = new_run(buckets=2), random.Random(seed)
    model, earlier = {}, None  # by id: step, rows, reward
    tend(run)  # the only pass that lists all files
    for step in range(14):
        before = dict(model)
        with run.writer() as writer:
            for name in (f"{draw.random():.6f}" for _ in range(draw.randrange(1, 5))):
                model[name] = step, rows(5, seed=draw.randrange(999)), None
                writer.append(name, tokens(6), model[name][1], step=step)
            name = draw.choice(list(model))
            writer.annotate(name, reward=step)
            writer.log(step, loss=step)
            model[name] = *model[name][:2], step
        if draw.random() < 0.3:
            run.delete([name := draw.choice(list(model))])
            del model[name]
        tend(run, keep_steps=8)
        kept = sorted({each[0] for each in model.values()})[-8:]
        model = {name: each for name, each in model.items() if each[0] in kept}

        assert run.request_ids() == sorted(model)
        for routing, (_, experts, reward) in zip(lake.run("run").get_many(model), model.values(), strict=True):
            np.testing.assert_array_equal(routing.experts[:5], experts)
            assert routing.annotations.get("reward") == reward
        now = run._snapshot().state.checkpoint
        if (changed := now.changed_since(earlier)) is not None:
            assert changed >= {name for name in {*before, *model} if before.get(name) is not model.get(name)}
        earlier = now

    state = run._snapshot().state
    segments = of_kind(state.everything.live, Kind.SEGMENT)
    total = Ledger.total([Ledger.decode(run._store.get(part.ledger), "") for part in now.head.parts]).remaining()
    assert dict(zip(*total.files.select(["file", "segments"]).to_pydict().values(), strict=True)) == Counter(
        segments["file"].to_pylist()
    )
    assert sum(total.cohorts["requests"].to_pylist()) == len(model)
    assert sorted(state.metrics["value"].to_pylist()) == list(range(14))
    assert run.verify().ok
    assert [key for key in lake.gc(grace=0, dry_run=True).files if "/revisions/" not in key] == []


def test_a_pass_reads_nothing_old_and_lists_no_data(small_parts):
    lake, run = new_run()
    write(run, range(4), each=50)
    tend(run)
    old = set(stored(lake)) - {head_of(run).parts[0].ledger, head_of(run).parts[0].id_index}
    write(run, [4], each=4, prefix="s1-2")  # in the midst of the old ids
    with calls_to(lake) as calls:
        assert tend(run).compacted.commits == 2
    read = {key for method, key, _ in calls if method == "get" and key in old}
    assert {key.split("/")[0] for key in read} <= {"commits", "bookkeeping", "runs"}
    assert {key for method, key, _ in calls if method.startswith("list")} == {"commits/run=run/"}


def test_all_buckets_are_joined_in_one_pass_with_one_read_of_each_file(lake):
    run = lake.create_run("run", routelake.ModelShape(48, 8, 2), buckets=2)
    for name in "0123456":  # four go to one bucket, and three to the other
        put(run, name)
    with calls_to(lake) as calls:
        report = tend(run).compacted
    assert (report.files_before, report.files_after) == (7, 2)
    assert sum(method == "get" and key.startswith("tokens/") for method, key, _ in calls) == 7


def test_upkeep_leaves_the_files_of_full_batches_and_compact_joins_them():
    _, run = new_run()
    write(run, range(5), num_tokens=(3 << 20) // 41)  # a row takes 41 bytes in memory
    run.finish()
    assert tend(run).compacted.files_after == 5
    assert run.compact().files_after == 1


def test_a_lookup_reads_one_file_of_each_part_side_by_side(small_parts):
    lake, run = new_run()
    for step, each in enumerate([80, 15, 2]):
        with run.writer() as writer:
            for name in ["a", *(f"{number}-{step}" for number in range(each)), "z"]:
                writer.append(name + str(step), tokens(6), rows(5), step=step)
            writer.annotate("a0", reward=step)
        tend(run)
    together = threading.Barrier(len(head_of(run).parts), timeout=20)
    assert together.parties == 3
    with watched(lake, lambda _, key, __: key.startswith("checkpoints/") and together.wait()):
        assert lake.run("run").get("a0").annotations == {"reward": 2}


def test_files_stay_for_the_grace_period():
    lake, run = new_run()
    write(run, range(5))
    before = set(stored(lake))
    assert tend(run, keep_steps=1, grace=3600).removed_files == 0
    assert before <= set(stored(lake))
    tend(run)
    assert len(stored(lake, "tokens")) == 1


def test_a_head_that_came_too_late_to_count_costs_no_file():
    lake, run = new_run()
    write(run, [0])
    tend(run)
    zombie = replace(head_of(run), replaced=list(stored(lake, "tokens")))
    zombie = replace(zombie, parts=[zombie.parts[0]._replace(ledger="another")])
    for step in (1, 2):
        write(run, [step])
        tend(run)
    run._store.put(run._manifest.keys.checkpoint(1), zombie.encode(run._manifest.version))
    run._store.delete([run._manifest.keys.upkeep_status])
    tend(run)
    assert (steps_of(run), run.verify().ok) == ([0, 1, 2], True)


@pytest.mark.parametrize("aid", ["ledger", "id_index"])
def test_a_damaged_ledger_or_index_costs_nothing(small_parts, aid):
    lake, run = new_run()
    write(run, range(3), each=9)
    tend(run)
    run._store.put(getattr(head_of(run).parts[0], aid), b"damaged")
    write(run, [3])
    put(run, "s2-1", 9, start=5, step=3)
    tend(run, keep_steps=2)
    assert (steps_of(run), run.get("s2-1").complete, run.verify().ok) == ([2, 3], True, True)
    assert len(stored(lake, "tokens")) == len(run.files())


def test_a_damaged_token_file_is_reported_and_retention_goes_on():
    lake, run = new_run()
    write(run, range(7))
    run._store.put(damaged := sorted(stored(lake, "tokens"))[1], b"damaged")
    with pytest.raises(FormatError, match=damaged):
        tend(run, keep_steps=6)
    assert (len(run.request_ids()), len(run.files()), damaged in status_of(run).error) == (6, 2, True)
    tend(run, keep_steps=5)
    assert (status_of(run).error, status_of(run).dropped_through_step, run.verify().ok) == (None, 1, True)


def test_a_full_disk_stops_compaction_and_not_gc():
    lake, run = new_run()
    write(run, range(5))
    tend(run, grace=3600)
    write(run, [5])
    full = failing(lake, lambda method, *_: method.startswith("put") and StorageError("No space left on device"))
    with full, pytest.raises(StorageError, match="No space"):
        tend(run)
    assert len(stored(lake, "tokens")) == 2


def test_what_a_killed_pass_left_goes_with_the_next_listing(monkeypatch):
    lake, run = new_run()
    write(run, range(5))
    with failing(lake, lambda method, *_: method == "put_if_absent" and SystemExit()), pytest.raises(SystemExit):
        tend(run)
    monkeypatch.setattr(passes, "LISTING_SECONDS", 0)
    tend(run)
    assert [len(stored(lake, area)) for area in ("tokens", "expert_load", "checkpoints")] == [1, 1, 1]


def test_two_copies_work_beside_a_writer(small_parts):
    lake, run = new_run()
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(lambda: [tend(lake.run("run"), keep_steps=3) for _ in range(5)]) for _ in range(2)]
        for job in [pool.submit(write, run, range(12), each=2), *jobs]:
            job.result()
    tend(run, keep_steps=3)
    assert (steps_of(run), run.verify().ok) == ([9, 10, 11], True)
    assert routelake.connect(lake).sql("SELECT sum(tokens) FROM expert_load").fetchall() == [(24 * rows(5).size,)]


def test_on_s3_later_passes_free_the_space_without_a_listing_of_the_data(s3_url):
    lake = routelake.Lake(s3_url)
    tend(run := lake.create_run("run", SHAPE, buckets=1))
    for steps in (range(2), range(2, 3)):
        write(run, steps)
        tend(run, keep_steps=1)
    assert (steps_of(run), len(stored(lake, "tokens")), status_of(run).collected) == ([2], 1, 2)


def test_the_thread_outlives_an_outage_and_makes_a_last_pass(caplog):
    lake, run = new_run()
    write(run, range(3))
    tried = threading.Semaphore(0)
    with failing(lake, lambda *_: tried.release() or StorageError("the store is down")):
        upkeep = run.upkeep(keep_steps=2, every=0.01)
        assert all(tried.acquire(timeout=20) for _ in range(8))
        assert (upkeep.succeeded_at, upkeep.error) == (None, "the store is down")
    with upkeep:
        write(run, [3])
    assert (steps_of(run), upkeep.error, caplog.text.count("upkeep of run 'run' failed")) == ([2, 3], None, 1)
    status = status_of(run)
    assert (status.succeeded_at <= upkeep.succeeded_at, status.every, str(status.retention)) == (True, None, "2 steps")
    with outage(lake):
        run.upkeep().close()


def test_the_thread_leaves_a_new_run_of_the_same_name_alone():
    lake, run = new_run()
    with run.upkeep(keep_steps=1, every=3600) as upkeep:
        lake.delete_run("run")
        write(namesake := lake.create_run("run", run.shape), range(3))
    assert (steps_of(namesake), "was deleted" in upkeep.error) == ([0, 1, 2], True)
