import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars
import pyarrow.dataset
import pytest

import routelake
from routelake import FormatError, InputError, StorageError
from routelake.lake.format import checkpoint
from tests.lake.common import SHAPE, age, calls_to, failing, files_in, put, rows, tokens, watched


@pytest.fixture
def run(lake):
    """Five steps of three requests, a commit for each step."""
    run = lake.create_run("run", SHAPE, buckets=2)
    with run.writer() as writer:
        for step in range(5):
            for number in range(3):
                writer.append(f"epoch_{step}:{number}", tokens(6), rows(5, seed=3 * step + number), step=step)
                writer.annotate(f"epoch_{step}:{number}", reward=step)
            writer.flush()
    return run


def query(lake, sql):
    return routelake.connect(lake).sql(sql).fetchall()


def contents(lake):
    return {path: path.read_bytes() for path in files_in(lake.url)}


def test_delete_takes_ids_a_prefix_steps_or_several_of_them(run):
    assert run.delete(["epoch_0:0", "never there"]) == 1
    assert run.delete(prefix="epoch_1:") == 3
    assert run.delete(prefix="epoch_%") == 0
    assert run.delete(["epoch_2:0", "epoch_3:0"], steps=range(3, 9)) == 1
    assert run.delete(steps=range(3, 9)) == 5
    assert run.request_ids() == ["epoch_0:1", "epoch_0:2", "epoch_2:0", "epoch_2:1", "epoch_2:2"]
    for arguments in ({}, {"prefix": ""}, {"steps": (1, 2)}, {"request_ids": "epoch_0:1"}):
        with pytest.raises(InputError):
            run.delete(**arguments)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_deleted_id_can_be_written_again_as_another_request(run, compacted):
    if compacted:
        run.compact()
    run.delete(steps=range(4, 5))
    with run.writer() as writer:
        writer.append("epoch_4:0", [1, 2, 3], rows(2, seed=99), step=4)
    routing = run.get("epoch_4:0")
    assert (routing.token_ids.tolist(), routing.annotations) == ([1, 2, 3], {})
    np.testing.assert_array_equal(routing.experts[:2], rows(2, seed=99))


def test_dry_runs_report_what_would_happen_and_change_nothing(lake, run):
    before = contents(lake)
    assert run.delete(prefix="epoch_1", dry_run=True) == 3
    planned = run.compact(keep_steps=2, dry_run=True)
    assert contents(lake) == before
    assert run.compact(keep_steps=2) == planned
    before = contents(lake)
    planned = lake.gc(grace=0, dry_run=True)
    assert contents(lake) == before
    assert lake.gc(grace=0) == planned
    assert len(planned.files) == len(before) - len(contents(lake)) > 0


def test_compaction_leaves_a_file_for_each_bucket_and_a_second_one_does_nothing(lake, run):
    report = run.compact()
    assert (report.commits, report.files_after, len(run.files())) == (6, 2, 2)
    lake.gc(grace=0)
    assert [len(files_in(lake.url, area)) for area in ("tokens", "expert_load", "checkpoints")] == [2, 1, 1]
    before = contents(lake)
    assert run.compact().commits == 0
    assert contents(lake) == before
    assert run.get("epoch_3:1").annotations == {"reward": 3}


def test_one_request_of_a_compacted_run_costs_one_file_of_the_catalog(lake, monkeypatch):
    monkeypatch.setattr(checkpoint, "ENTRIES_AT_ONCE", 99)
    with lake.create_run("run", SHAPE).writer() as writer:
        for number in range(1000):
            writer.append(f"r{number}", [number, 1], rows(1))
            writer.annotate(f"r{number}", reward=number)
    lake.run("run").compact()
    with calls_to(lake) as calls:
        lake.run("run").get("r500")
    assert len([key for _, key, _ in calls if key.startswith("checkpoints/")]) == 1
    routings = lake.run("run").get_many(f"r{number}" for number in range(1000))
    assert [(r.token_ids[0], r.annotations["reward"]) for r in routings] == [(n, n) for n in range(1000)]


def test_retention_drops_old_routing_and_keeps_its_rollups_for_ever(lake, run):
    put(run, "served")
    load = "SELECT step, layer, expert, sum(tokens) FROM expert_load GROUP BY ALL ORDER BY ALL"
    before = query(lake, load)
    assert run.compact(keep_steps=2).expired_requests == 9
    assert run.compact(keep_steps=1).expired_requests == 3
    lake.gc(grace=0)
    assert query(lake, load) == before
    assert query(lake, "SELECT DISTINCT step FROM routing ORDER BY ALL") == [(4,), (None,)]
    assert run.verify().ok


def test_gc_keeps_what_a_reader_of_the_last_grace_period_may_need(lake, run):
    age(lake.url, 7200)
    with routelake.connect(lake) as connection:
        run.compact()
        assert lake.gc().files == ()
        assert connection.execute("SELECT count(*) FROM routing").fetchone() == (15 * 5 * 6,)
    age(lake.url, 7200)
    assert lake.gc().files


def test_gc_never_touches_a_file_that_is_not_ours(lake, run, tmp_path):
    folders = {path.parent for path in files_in(lake.url)} | {tmp_path / "lake"}
    names = ["notes.txt", "data.parquet", "0000000000.parquet.bak", "00000000-00000001-0123456789ab-0000000000.parquet"]
    foreign = [folder / name for folder in folders for name in names]
    for path in foreign:
        path.write_text("mine")
    run.compact()
    lake.gc(grace=0)
    assert len(run.request_ids()) == 15
    lake.delete_run("run")
    lake.gc(grace=0)
    assert {path for path in files_in(lake.url) if path.stat().st_size} == set(foreign)


def test_gc_leaves_copies_of_our_files_in_a_folder_of_the_users(lake, run):
    run.compact()
    copies = set()
    for path in files_in(lake.url):
        area, folder, *rest = path.relative_to(lake.url).parts
        copies.add(copy := Path(lake.url, area, folder, "backup", *rest))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    assert lake.gc(grace=0).files
    assert copies <= set(files_in(lake.url))


def test_gc_takes_nothing_from_a_run_whose_folders_were_renamed(lake, run):
    def rename(old, new):
        for folder in Path(lake.url).glob(f"*/run={old}"):
            folder.rename(folder.with_name(f"run={new}"))

    rename("run", "RUN")
    assert lake.gc(grace=0).files == ()
    rename("RUN", "better")
    for call in (lambda: lake.run("better"), lambda: lake.gc(grace=0)):
        with pytest.raises(FormatError, match="names another run, 'run'"):
            call()
    rename("better", "run")
    assert (len(run.request_ids()), run.verify().ok) == (15, True)


def test_gc_leaves_a_run_alone_whose_manifest_was_lost_or_whose_delete_was_cut_short(lake, run):
    def crash(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), watched(lake, lambda method, *_: method == "put" and crash()):
        lake.delete_run("run")
    assert (lake.gc(grace=0).files, len(run.request_ids())) == ((), 15)
    other = lake.create_run("other", SHAPE)
    put(other, "a")
    lake._store.delete([other._manifest.keys.manifest])
    assert lake.gc(grace=0).files == ()


def test_a_delete_that_a_listing_missed_does_not_cost_the_rewritten_request_its_rows(lake):
    run = lake.create_run("run", SHAPE)
    put(run, "a", seed=1)
    with run.writer() as writer:
        writer.append("other", tokens(2), rows(1))
        writer.flush()

        def rewrite_once(method, *_):  # after the writers are listed, and before their commits are
            if method == "list_names" and not done:
                done.append(routelake.Lake(lake.url).run("run").delete(["a"]))
                writer.append("a", tokens(6), rows(5, seed=2))
                writer.flush()

        done, compactor = [], routelake.Lake(lake.url)
        with watched(compactor, rewrite_once):
            compactor.run("run").compact()
    np.testing.assert_array_equal(run.get("a").experts[:5], rows(5, seed=2))


def test_writers_readers_and_two_copies_of_upkeep_run_side_by_side(s3_url):
    def write(name):
        with routelake.Lake(s3_url).create_run("run", SHAPE, buckets=1).writer() as writer:
            for number in range(6):
                writer.append(f"{name}{number}", tokens(6), rows(5, seed=number))
                writer.flush()
                np.testing.assert_array_equal(writer.run.get(f"{name}{number}").experts[:5], rows(5, seed=number))

    def keep_up():
        lake = routelake.Lake(s3_url)
        for _ in range(3):
            lake.create_run("run", SHAPE, buckets=1).compact()
            lake.gc(grace=0)
            time.sleep(0.1)

    with ThreadPoolExecutor(4) as pool:
        for job in [pool.submit(write, "a"), pool.submit(write, "b"), pool.submit(keep_up), pool.submit(keep_up)]:
            job.result()
    assert routelake.connect(s3_url).execute("SELECT count(*), sum(routed_tokens) FROM segments").fetchone() == (12, 60)
    assert routelake.Lake(s3_url).run("run").verify().ok


def test_polars_and_pyarrow_read_a_compacted_runs_files_with_shifts_and_masks(run):
    put(run, "epoch_0:0", 9, seed=50)
    run.delete(prefix="epoch_1")
    run.compact()
    expected = sorted(
        (routing.request_id, position, routing.experts[position, 2, 1])
        for routing in run.get_many(run.request_ids())
        for position in np.flatnonzero(routing.valid)
    )
    frame = polars.scan_parquet(run.files()).drop_nulls("layer_2_0")
    assert (
        sorted(frame.select("request_id", "position", polars.col("layer_2_0") // 256 % 256).collect().rows())
        == expected
    )
    table = pyarrow.dataset.dataset(run.files()).to_table(filter=pyarrow.dataset.field("layer_2_0").is_valid())
    assert sorted((r["request_id"], r["position"], r["layer_2_0"] >> 8 & 255) for r in table.to_pylist()) == expected


def test_gc_frees_space_on_a_disk_that_takes_no_put(lake, run):
    with run.writer() as idle:  # gc wants to fence it
        idle.append("last", tokens(6), rows(5))
        idle.flush()
        run.compact()
        full = failing(lake, lambda method, *_: method.startswith("put") and StorageError("No space left on device"))
        with full, pytest.raises(StorageError, match="No space"):
            lake.gc(grace=0)
        assert len(files_in(lake.url, "tokens")) == 2
    assert (len(run.request_ids()), run.verify().ok) == (16, True)


def test_gc_frees_a_deleted_runs_space_on_a_disk_that_takes_no_put(lake, run):
    lake.delete_run("run")
    with failing(lake, lambda method, *_: method.startswith("put") and StorageError("No space left on device")):
        assert lake.gc(grace=0).nbytes
    assert [path for path in files_in(lake.url) if path.stat().st_size] == []
