"""Runs with share_prefixes=True store equal beginnings once, and read as if they did not."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import routelake
from routelake import FormatError, Lake, StorageError
from routelake.lake.format import packing
from routelake.lake.write import shared_prefixes
from tests.lake import oracle
from tests.lake.common import SHAPE, age, files_in, flip, left_in_a_spool, outage
from tests.lake.sharing import assert_holds, beginning, commit, new_run, rollout, stored_rows, tidy

PROMPT = beginning(rollout(prompt=161, seed=1), 160)


def sample(seed, **options):
    """It has 20 rows of its own."""
    return rollout(response=21, seed=10 + seed, history=PROMPT, **options)


def send(writer, **requests):
    for request_id, segment in requests.items():
        segment.append_to(writer, request_id, SHAPE)
    writer.flush()
    return requests


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path / "lake", share_prefixes=True)


@pytest.mark.parametrize("partitioning", ["bucket", "request"])
def test_samples_in_one_commit_and_in_several_store_their_prompt_once(tmp_path, partitioning):
    run = new_run(tmp_path, share_prefixes=True, partitioning=partitioning)
    with run.writer() as writer:
        requests = send(writer, a=sample(0), b=replace(sample(1), cached_tokens=144))
        requests |= send(writer, c=sample(2, step=1)) | send(writer, d=sample(3), e=sample(4))
    for _ in range(2):
        assert stored_rows(run) == 160 + 5 * 20
        assert_holds(run, requests)
        tidy(run)
    [segment] = run.segments("c")
    assert (segment.start, segment.valid.sum()) == (0, 180)
    [fetched] = routelake.fetch(pickle.loads(pickle.dumps(run.locate(["e"]))))
    assert np.array_equal(fetched.experts[:-1], requests["e"].rows)


def test_nothing_is_shared_unless_asked_for(tmp_path):
    run = new_run(tmp_path)
    commit(run, a=sample(0), b=sample(1))
    assert stored_rows(run) == 2 * 180


def with_row(segment, position, row):
    return replace(segment, rows=(*segment.rows[:position], row, *segment.rows[position + 1 :]))


@pytest.mark.parametrize(
    "change",
    [
        lambda s: with_row(s, 100, (*s.rows[100][:-1], s.rows[100][-1][::-1])),
        lambda s: with_row(s, 100, None),
        lambda s: replace(s, token_ids=(*s.token_ids[:100], 7, *s.token_ids[101:])),
        lambda s: replace(s, logprobs=(*s.logprobs[:100], -1.5, *s.logprobs[101:])),
    ],
    ids=["experts", "missing", "token", "logprob"],
)
def test_sharing_ends_where_anything_differs(run, change):
    requests = {"a": sample(0), "b": change(sample(1)), "c": change(sample(2))}
    commit(run, **requests)
    holes = requests["b"].rows.count(None)
    assert stored_rows(run) == 180 + (180 - 96 - holes) + 20
    assert_holds(run, requests)


def test_the_same_rows_from_other_weights_keep_their_version(run):
    requests = {"a": sample(0), "b": sample(1, version=1)}
    commit(run, **requests)
    assert_holds(run, requests)


def test_an_agent_with_an_id_for_each_turn_stores_each_row_about_once(run):
    requests, turn = {}, None
    with run.writer() as writer:
        for number in range(6):
            turn = rollout(prompt=30, response=50, seed=number, history=turn, step=number)
            requests |= send(writer, **{f"turn-{number}": turn})
    for _ in range(2):
        assert 6 * 80 - 1 <= stored_rows(run) <= 6 * 80 + 5 * 8
        assert_holds(run, requests)
        tidy(run)


def test_rows_outlive_their_first_request_and_go_with_their_last(run, tmp_path):
    requests = {"a": sample(0), "b": sample(1, step=1), "c": sample(2, step=2)}
    commit(run, **requests)
    run.delete(["a"])
    del requests["a"]
    assert_holds(run, requests)
    tidy(run)
    assert stored_rows(run) == 160 + 2 * 20
    run.compact(keep_steps=1)
    tidy(run)
    assert_holds(run, {"c": requests["c"]}, oracle.load({"b": [requests["b"]]}, SHAPE))
    run.delete(["c"])
    tidy(run)
    assert files_in(tmp_path / "lake", "tokens") == []


def test_a_prefix_survives_upkeep_between_siblings_even_when_no_request_has_it(run, tmp_path):
    with run.writer() as writer:
        send(writer, a=sample(0))
        run.delete(["a"])
        run.compact()
        age(tmp_path / "lake", 100)
        writer.log(0, loss=1.0)  # so that gc finds it alive
        writer.flush()
        Lake(tmp_path / "lake").gc(grace=50)
        requests = send(writer, b=sample(1))
        run.compact()
        requests |= send(writer, c=sample(2))
        assert stored_rows(run) == 160 + 3 * 20
    tidy(run)
    assert stored_rows(run) == 160 + 2 * 20
    assert_holds(run, requests)


def test_a_fenced_writer_stores_again_what_it_held(run):
    with run.writer() as writer:
        send(writer, a=sample(0))
        run.delete(["a"])
        tidy(run)
        tidy(run)
        assert files_in(run._store.url, "tokens") == []
        requests = send(writer, b=sample(1)) | send(writer, c=sample(2))
    assert stored_rows(run) == 160 + 2 * 20
    assert_holds(run, requests)


def test_a_rewind_takes_the_first_sample_and_leaves_its_rows_to_the_others(run):
    requests = {"a": sample(0, step=5), "b": sample(1, step=3)}
    commit(run, **requests)
    run.rewind(4)
    tidy(run)
    assert_holds(run, {"b": requests["b"]})
    oracle.assert_reads_equal(Lake(run._store.url).run("run", attempt=0), {k: [v] for k, v in requests.items()})


@pytest.mark.parametrize("fails", [lambda *_: True, lambda method, key: key.startswith("commits/") and "put" in method])
def test_a_spool_is_whole_when_another_process_sends_it(run, tmp_path, fails):
    requests = {"a": sample(0), "b": sample(1)}
    spool = left_in_a_spool(
        run._store.url, tmp_path, lambda w: [each.append_to(w, name, SHAPE) for name, each in requests.items()], fails
    )
    tidy(run)
    run.writer(spool_folder=spool).close()
    assert stored_rows(run) == 160 + 2 * 20
    assert_holds(run, requests)


def test_batches_that_wait_out_an_outage_still_share(tmp_path):
    lake = Lake(tmp_path / "lake")
    run = lake.create_run("run", SHAPE, share_prefixes=True)
    requests = {f"s{number}": sample(number) for number in range(6)}
    with run.writer(batch_bytes=1, spool_folder=tmp_path / "spool") as writer:
        with outage(lake), pytest.raises(StorageError):
            send(writer, **requests)
        writer.flush()
    assert stored_rows(run) == 160 + 6 * 20
    assert_holds(run, requests)


def test_batches_that_are_encoded_ahead_share_with_those_on_their_way(run):
    with run.writer(batch_bytes=1) as writer:
        requests = send(writer, **{f"s{number}": sample(number) for number in range(12)})
    assert stored_rows(run) == 160 + 12 * 20
    assert_holds(run, requests)


@pytest.mark.parametrize("limit", ["HELD_COMMITS", "HELD_SECONDS", "IDLE_STEPS", "max_bytes"])
def test_a_writer_lets_go_of_old_files_and_then_stores_their_rows_again(run, monkeypatch, limit):
    if limit != "max_bytes":
        monkeypatch.setattr(shared_prefixes, limit, {"HELD_COMMITS": 2, "HELD_SECONDS": 0, "IDLE_STEPS": 1}[limit])
    with run.writer(max_bytes=20_000 if limit == "max_bytes" else 2**20) as writer:
        send(writer, a=sample(0))
        [first] = run.files()
        run.delete(["a"])
        requests = {}
        for step in (1, 2, 3):
            requests |= send(writer, **{f"other-{step}": rollout(100, seed=step + 1, step=step)})
        run.compact()
        requests |= send(writer, b=sample(1, step=3))
        assert first not in run.files()
    tidy(run)
    assert_holds(run, requests)


def test_verify_names_every_request_that_needs_a_damaged_file(run):
    with run.writer() as writer:
        send(writer, a=sample(0))
        [shared] = run.files()
        send(writer, b=sample(1), other=rollout(100, seed=5))
    flip(Path(shared), 300)
    assert [problem.request_ids for problem in run.verify().problems] == [("a", "b")]
    with pytest.raises(FormatError, match="cannot read request 'b'"):
        run.get("b")


def test_a_writer_process_shares_too(run):
    with routelake.WriterProcess(run) as writer:
        requests = send(writer, a=sample(0)) | send(writer, b=sample(1))
    assert stored_rows(run) == 160 + 2 * 20
    oracle.assert_reads_equal(run, {name: [segment] for name, segment in requests.items()})


def test_a_known_prefix_is_not_counted_again(run, monkeypatch):
    counted, count = [], packing.count
    with run.writer() as writer:
        send(writer, a=sample(0), b=sample(1))
        monkeypatch.setattr(packing, "count", lambda words, *rest: counted.append(words.size) or count(words, *rest))
        send(writer, c=sample(2), d=sample(3))
    assert sum(counted) == 2 * 20 * SHAPE.num_moe_layers


@pytest.mark.parametrize(("shares", "cached", "commits"), [(True, 4000, 2), (True, 0, 4), (False, 4000, 4)])
def test_cached_rows_fill_a_batch_half_as_fast_where_they_are_shared(tmp_path, shares, cached, commits):
    run = Lake(tmp_path).create_run("run", routelake.ModelShape(24, 32, 8), share_prefixes=shares)
    experts = np.broadcast_to(np.arange(8), (4095, 24, 8))  # 0.86 MB with the tokens
    with run.writer(batch_bytes=1_500_000, batch_age=1000) as writer:
        for number in range(8):
            writer.append(str(number), np.arange(4096), experts, cached_tokens=cached)
        writer.flush()
        assert writer.stats.commits == commits
