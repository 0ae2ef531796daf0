"""A damaged file is an error that names it, and never wrong routing."""

import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import routelake
from routelake import FormatError, RouteLakeError
from routelake.lake.format.rollup import Rollup
from tests.lake.common import SHAPE, files_in, flip, put, rows, tokens


@pytest.fixture
def run(tmp_path):
    return routelake.Lake(tmp_path).create_run("run", SHAPE, buckets=1)


def seen(run):
    routing = run.get("a")
    arrays = routing.token_ids, routing.experts, routing.valid, routing.logprobs, routing.policy_version, routing.phase
    return [array.tobytes() for array in arrays], routing.complete, routing.step, routing.layers


@pytest.mark.parametrize("area", ["tokens", "commits", "checkpoints", "runs"])
def test_no_flipped_bit_gives_a_wrong_answer(run, tmp_path, area):
    put(run, "a", 20, prompt_tokens=4, logprobs=-np.arange(16), policy_version=3, step=2)
    if area == "checkpoints":
        run.compact()
    truth, [path] = seen(run), files_in(tmp_path, area)
    pick, size, refused = random.Random(0), path.stat().st_size, 0
    for offset in pick.sample(range(size), min(size, int(os.environ.get("ROUTELAKE_FLIPS", 120)))):
        bit = pick.randrange(8)
        flip(path, offset, bit)
        try:
            assert seen(routelake.Lake(tmp_path).run("run")) == truth, (offset, bit)
        except RouteLakeError:
            refused += 1
        flip(path, offset, bit)
    assert refused > 30


@pytest.mark.parametrize("pattern", ["commits/*/*/*.parquet", "commits/*/*.parquet", "expert_load/*/*.parquet"])
def test_a_flipped_bit_in_the_footer_of_a_commit_a_head_or_a_rollup_is_an_error(run, tmp_path, pattern):
    put(run, "a")
    if pattern == "commits/*/*.parquet":
        run.compact()
    [path] = tmp_path.glob(pattern)
    for offset in range(-8 - pq.read_metadata(path).serialized_size, -8, 97):
        flip(path, offset)
        assert [path.name in problem.message for problem in run.verify().problems] == [True]
        flip(path, offset)
    assert run.verify().ok


DAMAGE = {
    "flipped": lambda path: flip(path, pq.read_metadata(path).row_group(0).column(7).data_page_offset + 100),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_names_the_file_and_its_requests_and_deleting_those_mends_the_run(run, tmp_path, damage):
    put(run, "hit", 500)
    [path] = files_in(tmp_path, "tokens")
    experts = put(run, "spared", 500)
    damage(path)
    with pytest.raises(FormatError, match=f"cannot read request 'hit': .*{path.name}"):
        run.get_many(["spared", "hit"])
    np.testing.assert_array_equal(run.get("spared").experts[:-1], experts)
    [problem] = run.verify().problems
    assert (path.name in problem.message, problem.request_ids) == (True, ("hit",))

    run.delete(problem.request_ids)
    run.compact()
    assert run.verify().ok
    assert routelake.connect(tmp_path).execute("SELECT sum(tokens) FROM expert_load").fetchone() == (experts.size,)


def test_a_run_with_retention_can_be_mended_too_and_keeps_the_counts_of_the_lost_rows(tmp_path, caplog):
    run = routelake.Lake(tmp_path).create_run("run", SHAPE, partitioning="request")
    for step, request_id in enumerate(["expired", "hit", "deleted", "kept"]):
        put(run, request_id, step=step)
    run.compact(keep_steps=3)
    next(tmp_path.glob("tokens/*/request=hit/*")).unlink()
    run.delete(["hit", "deleted"])
    run.compact()
    assert (run.verify().ok, "cannot read request 'hit'" in caplog.text) == (True, True)
    load = routelake.connect(tmp_path).execute(
        "SELECT step, sum(tokens) FROM expert_load GROUP BY ALL HAVING sum(tokens) > 0"
    )
    assert dict(load.fetchall()) == dict.fromkeys([0, 1, 3], rows(5).size)


def test_requests_in_a_damaged_files_other_row_groups_stay_readable(run, tmp_path):
    with run.writer() as writer:
        writer.append("hit", tokens(5000), rows(4999))
        writer.append("spared", tokens(100), rows(99))
        writer.append("gone", tokens(100), rows(99))
    DAMAGE["flipped"](files_in(tmp_path, "tokens")[0])
    run.delete(["hit", "gone"])
    run.compact()
    np.testing.assert_array_equal(run.get("spared").experts[:-1], rows(99))
    assert run.verify().ok


def test_verify_counts_rollups_again_and_compaction_rebuilds_an_unreadable_one(run, tmp_path):
    experts = put(run, "a", 50)
    [path] = files_in(tmp_path, "expert_load")
    rollup = Rollup(run._manifest).load(path.read_bytes(), "")
    path.write_bytes(rollup.merge(rollup.cells).encode())
    assert "its counts differ" in run.verify().problems[0].message
    path.unlink()
    assert path.name in run.verify().problems[0].message
    run.compact()
    assert run.verify().ok
    assert routelake.connect(tmp_path).execute("SELECT sum(tokens) FROM expert_load").fetchone() == (experts.size,)


def test_a_lost_commit_is_an_error_and_not_a_shorter_run(run, tmp_path):
    with run.writer() as writer:
        for request_id in "ab":
            writer.append(request_id, tokens(6), rows(5))
            writer.flush()
    first = files_in(tmp_path, "commits")[0]
    first.unlink()
    with pytest.raises(routelake.StorageError, match=f"{first}: it does not exist"):
        run.get("b")
    assert not run.verify().ok
    with pytest.raises(routelake.StorageError):
        routelake.Lake(tmp_path).gc(grace=0)
    assert len(files_in(tmp_path, "tokens")) == 2


def test_a_lost_checkpoint_is_an_error_and_gc_keeps_the_files_that_it_listed(tmp_path):
    lake = routelake.Lake(tmp_path)
    run = lake.create_run("run", SHAPE, partitioning="request")
    for request_id in "abc":
        put(run, request_id)
    run.compact()
    lake.gc(grace=0)
    [head] = tmp_path.glob("commits/*/*.parquet")
    head.unlink()
    for call in (lambda: lake.run("run").get("c"), lambda: lake.gc(grace=0)):
        with pytest.raises(FormatError, match=f"{head.name} is missing"):
            call()
    assert len(files_in(tmp_path, "tokens")) == 3


def test_readers_ignore_columns_that_they_do_not_know(run, tmp_path):
    experts = put(run, "a")
    [path] = files_in(tmp_path, "commits")
    table = pq.ParquetFile(path).read()
    pq.write_table(table.add_column(0, "from_the_future", pa.repeat(1, len(table))), path)
    np.testing.assert_array_equal(run.get("a").experts[:5], experts)
