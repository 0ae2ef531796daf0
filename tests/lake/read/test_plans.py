"""`locate` in one process and `fetch` in another."""

import multiprocessing
import pickle
import threading
import zlib

import numpy as np
import pytest

from routelake import (
    ConflictError,
    FormatError,
    IncompleteError,
    InputError,
    Lake,
    ModelShape,
    NotFoundError,
    fetch,
    split_plans,
)
from routelake.lake.read.plan import Origin
from tests.lake.common import SHAPE, calls_to, files_in, flip, put, rows, tokens


@pytest.fixture
def run(lake):
    return lake.create_run("run", SHAPE, buckets=1)


def sent(plans):
    return [pickle.loads(pickle.dumps(plan)) for plan in plans]


def tend(lake, run):
    """Moves every request, and removes the files that held them."""
    before = set(run.files())
    put(run, f"filler-{len(before)}-{min(before)[-24:]}")
    run.compact()
    lake.gc(grace=0)
    assert before.isdisjoint(map(str, files_in(lake.url, "tokens")))


def test_a_plan_gives_what_was_appended(lake_url):
    run = Lake(lake_url).create_run("run", SHAPE)
    first = put(run, "a", 6, final=False, step=3, group="g", labels={"domain": "math"}, prompt_tokens=2)
    second = put(run, "a", 10, seed=1, start=5, step=3, prompt_tokens=8)
    other = put(run, "b", 4, seed=2)
    plans = sent(run.locate(["b", "a", "b"]))
    assert [(plan.request_id, plan.num_tokens, plan.step, plan.group) for plan in plans[:2]] == [
        ("b", 4, None, None),
        ("a", 10, 3, "g"),
    ]
    b, a, b_again = fetch(plans, iter([2, 0]), [None, slice(3, 9), slice(1, 2)])
    assert np.array_equal(a.experts, np.concatenate([first, second])[3:9, [2, 0]])
    assert a.token_ids.tolist() == tokens(10)[3:9].tolist()
    assert a.sampled.tolist() == [True, True, True, False, False, True]
    assert a.labels == {"domain": "math"}
    assert np.array_equal(b.experts[:-1], other[:, [2, 0]])
    assert np.array_equal(b_again.experts, other[1:2, [2, 0]])


def test_another_process_needs_only_the_plans(s3_url):
    run = Lake(s3_url).create_run("run", SHAPE)
    experts = put(run, "a")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        [routing] = pool.apply(fetch, [run.locate(["a"])])
    assert np.array_equal(routing.experts[:-1], experts)


def test_a_fetch_reads_token_files_and_nothing_else(lake, run):
    put(run, "a")
    plans = sent(run.locate(["a"]))
    with calls_to(other := Lake(lake.url)) as calls:
        fetch(plans, lake=other)
    assert {(method, key.split("/")[0]) for method, key, _ in calls} == {("get", "tokens")}


def test_a_plan_is_a_thousandth_of_a_long_request(lake):
    shape = ModelShape(24, 32, 8)
    run = lake.create_run("a-run-with-a-name-as-long-as-people-make-them", shape)
    name, experts = "chatcmpl-" + "0f9e8d7c" * 4, rows(8191, shape)
    with run.writer() as writer:
        for stop in range(1024, 8193, 1024):
            start = max(stop - 1025, 0)
            turn = {"start": start, "prompt_tokens": stop - 500, "final": stop == 8192}
            writer.append(name, tokens(stop), experts[start : stop - 1], step=100, group="task-1234", **turn)
            writer.flush()
    assert len(pickle.dumps(run.locate([name])[0])) < 8192 * 24 * 8 / 1000


@pytest.mark.parametrize(
    ("url", "is_kept"),
    [
        ("ftp://me:hunter2@127.0.0.1/lake", False),
        ("simplecache::sftp://me:hun/ter2@127.0.0.1/lake", False),
        ("az://container/lake?sig=hunter2", False),
        ("abfs://container@account/lake", True),
        ("hdfs://127.0.0.1:8020/lake", True),
        ("s3://bucket/why?", True),
        ("/data/why?", True),
    ],
)
def test_a_url_that_may_hold_a_secret_is_left_out(url, is_kept):
    assert Origin.public(url) == (url if is_kept else None)


def test_plans_without_a_url_are_fetched_from_a_given_lake(lake, run, monkeypatch):
    experts = put(run, "a")
    with monkeypatch.context() as patch:
        patch.setattr(run._store, "url", "ftp://me:hunter2@127.0.0.1/lake")
        [plan] = run.locate(["a"])
    assert b"hunter2" not in zlib.decompress(plan.__reduce__()[1][0])
    with pytest.raises(InputError, match="lake=routelake"):
        fetch([plan])
    assert np.array_equal(fetch([plan], lake=lake)[0].experts[:-1], experts)


def test_locate_waits_for_a_request(run):
    threading.Timer(0.1, put, [run, "a"]).start()
    assert run.locate(["a"], timeout=60)[0].complete


def test_late_and_absent_requests_do_not_cost_the_others(run):
    done, begun = put(run, "done"), put(run, "late", seed=1, final=False)
    with pytest.raises(IncompleteError, match="late"):
        run.locate(["done", "late"], timeout=0.01)
    with pytest.raises(NotFoundError, match="absent"):
        run.locate(["done", "absent"])
    plans = run.locate(["absent", "late", "done"], timeout=0.01, missing_ok=True)
    assert [plan and plan.complete for plan in plans] == [None, False, True]
    with pytest.raises(InputError, match="missing_ok"):
        fetch(plans)
    nothing, late, whole = fetch(plans, missing_ok=True)
    assert nothing is None
    assert np.array_equal(late.experts[:-1], begun)
    assert np.array_equal(whole.experts[:-1], done)


def test_a_conflict_does_not_cost_the_others(run):
    put(run, "a"), put(run, "b")
    with run.writer() as writer:
        writer.append("a", tokens(8) + 1, rows(7))
    plans = run.locate(["a", "b"])
    with pytest.raises(ConflictError, match="'a'"):
        fetch(plans)
    assert [routing and routing.request_id for routing in fetch(plans, missing_ok=True)] == [None, "b"]


def test_an_outdated_plan_gives_the_request_as_it_was_located(lake, run):
    put(run, "a", 6, final=False, prompt_tokens=2)
    plans = run.locate(["a"])
    [before] = fetch(plans)
    put(run, "a", 10, seed=1, start=5, prompt_tokens=5)
    tend(lake, run)
    [after] = fetch(sent(plans))
    for name, value in vars(before).items():
        np.testing.assert_equal(getattr(after, name), value, name)


def test_an_outdated_plan_never_gives_a_namesakes_rows(lake, run):
    put(run, "a")
    kept = put(run, "b", seed=1)
    old = run.locate(["a", "b"])
    run.delete(["a"])
    new = put(run, "a", seed=2)
    plans = old + run.locate(["a"])
    tend(lake, run)
    with pytest.raises(NotFoundError, match="'a' of run 'run' was deleted"):
        fetch(old)
    gone, b, a = fetch(plans, missing_ok=True)
    assert gone is None
    assert np.array_equal(b.experts[:-1], kept)
    assert np.array_equal(a.experts[:-1], new)


def test_an_outdated_plan_is_not_mixed_with_a_shorter_conflict_that_came_later(lake, run):
    with run.writer() as writer:
        writer.append("a", tokens(12), rows(11))
    plans = run.locate(["a"])
    with run.writer() as writer:
        writer.append("a", tokens(6) + 1, rows(5, seed=1))
    tend(lake, run)
    with pytest.raises(ConflictError, match="disagree"):
        fetch(plans)


def test_an_outdated_plan_gives_its_own_attempts_rows(lake, run):
    first = put(run, "a", step=5)
    plans = run.locate(["a"])
    tend(lake, run)
    run.rewind(5)
    second = put(run, "a", seed=1, step=5)
    plans += run.locate(["a"])
    tend(lake, run)
    assert [plan.attempt for plan in sent(plans)] == [0, 1]
    assert [routing.experts[:-1].tolist() for routing in fetch(plans)] == [first.tolist(), second.tolist()]


def test_an_outdated_plan_of_a_branch_outlives_its_parent(lake, run):
    parent, own = put(run, "parent", 10), put(run, "branch", 9, seed=1, start=4, parent="parent")
    plans = run.locate(["branch"])
    run.delete(["parent"])
    put(run, "parent", 10, seed=2)
    tend(lake, run)
    assert np.array_equal(fetch(sent(plans))[0].experts[:-1], np.concatenate([parent[:4], own]))


def test_the_rows_that_a_group_shares_are_fetched_once(lake):
    run = lake.create_run("run", SHAPE, share_prefixes=True)
    samples = [np.concatenate([rows(20_000), rows(99, seed=number)]) for number in range(1, 9)]
    with run.writer() as writer:
        for number, experts in enumerate(samples):
            writer.append(str(number), tokens(20_100), experts, prompt_tokens=20_000)
            writer.flush()
    plans = sent(run.locate(map(str, range(8))))
    with calls_to(other := Lake(lake.url)) as calls:
        routings = fetch(plans, lake=other)
    assert all(np.array_equal(each.experts[:-1], experts) for each, experts in zip(routings, samples, strict=True))
    assert sum(len(data) for *_, data in calls) <= sum(path.stat().st_size for path in files_in(lake.url, "tokens"))


def test_a_plan_never_gives_the_rows_of_a_later_run_of_that_name(lake, run):
    put(run, "a")
    plans = run.locate(["a"])
    lake.delete_run("run")
    lake.gc(grace=0)
    with pytest.raises(NotFoundError, match="no run 'run'"):
        fetch(plans)
    put(lake.create_run("run", SHAPE), "a", seed=1)
    with pytest.raises(NotFoundError, match="deleted"):
        fetch(plans)


@pytest.mark.parametrize("where", ["page", "footer"])
def test_damage_is_an_error_even_where_missing_is_ok(lake, run, where):
    put(run, "a", 2000)
    plans = run.locate(["a"])
    [path] = files_in(lake.url, "tokens")
    flip(path, -plans[0]._map.stretches[0].file.footer_size + (-100 if where == "page" else 100))
    with pytest.raises(FormatError, match=r"'a'.* damaged"):
        fetch(plans, missing_ok=True)


def test_plans_of_several_runs_go_together(lake, run):
    other = lake.create_run("other", ModelShape(2, 300, 3))
    expected = [put(other, "a"), put(run, "a")]
    for routing, experts in zip(fetch(other.locate(["a"]) + run.locate(["a"])), expected, strict=True):
        assert np.array_equal(routing.experts[:-1], experts)


def test_a_split_gives_each_part_neighbours(run):
    with run.writer() as writer:
        for number in range(9):
            writer.append(str(number), tokens(4), rows(3))
    ids = [*"518", "absent", *"230764"]
    parts = split_plans(run.locate(ids, missing_ok=True), 3)
    assert [[ids[index] for index in part] for part in parts] == [["absent", *"012"], [*"345"], [*"678"]]


@pytest.mark.parametrize("plans", ["a", ["a"], None, [{}]])
def test_what_is_not_a_list_of_plans_is_refused(plans):
    with pytest.raises(InputError, match=r"run\.locate"):
        fetch(plans)
